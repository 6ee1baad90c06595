/* Sorts launches into tallies, and keeps a few of each tally with their data.
 *
 * A sample is two files in `samples/`. KEY-N.json describes the launch and its arguments. KEY-N.bin
 * has each buffer's bytes before the launch, and also after it if they changed.
 */

#include "layer.h"

#include <fcntl.h>
#include <unistd.h>

/* The launches of a tally that are kept. The first often has dull data, such as zeros. */
static const uint64_t KEPT_LAUNCHES[KEPT_SAMPLES] = {0, 3, 40};
static const size_t ORIGIN[3];

#define NO_EVENTS 0, NULL, NULL

typedef struct {
    /* NULL if the argument is no buffer and no image. */
    cl_mem handle;
    Region region;
    /* The first argument that is the very same memory. Only that one has the fields below. */
    cl_uint alias;
    cl_uint type;
    /* An image's width, height and depth. */
    size_t shape[3], bytes;
    uint64_t hash;
    long before, after;
} Memory;

struct Sample {
    const Launch *launch;
    Tally *tally;
    int number;
    uint64_t reserved;
    FILE *data;
    void *scratch;
    Memory memories[];
};

/* Finds which arguments are memory, and which are the same. `memories` starts as zeros. */
static void find_memories(const Kernel *kernel, Memory *memories)
{
    for (cl_uint at = 0; at < kernel->count; at++) {
        Memory *memory = &memories[at];
        cl_mem handle = object_in(&kernel->arguments[at]);
        if (handle && tally_of_memory(handle) && find_region(handle, &memory->region))
            memory->handle = handle;
        memory->alias = 0;
        while (memory->alias < at && relation_of(memories[memory->alias].region, memory->region) != SAME)
            memory->alias++;
    }
}

static void note_values(const Kernel *kernel, Tally *tally)
{
    for (cl_uint at = 0; at < kernel->count && at < TRACKED_ARGUMENTS; at++) {
        const Argument *argument = &kernel->arguments[at];
        const uint32_t value = hash_of(0, argument->bytes, argument->kind == BYTES ? argument->size : 0) | 1;
        uint32_t first = 0;
        if (!atomic_compare_exchange_strong(&tally->first_values[at], &first, value) && first != value)
            tally->varying |= (uint64_t)1 << at;
    }
}

/* One winner can serve the launches of a tally. They differ by less than a factor of 2 on each axis. */
Tally *tally_of_launch(const Launch *launch)
{
    const Kernel *kernel = launch->kernel;
    const uint64_t source = kernel->build ? kernel->build->key : 0;
    const uint64_t binary = source ? 0 : binary_hash_of(kernel->program);
    const bool is_plain = has_plain_arguments(kernel);
    const bool has_offset = launch->offset[0] || launch->offset[1] || launch->offset[2];
    const uint64_t facts[] = {
        source, binary, is_plain, has_offset, launch->rank, launch->local[0], launch->local[1], launch->local[2],
        octave(launch->global[0]), octave(launch->global[1]), octave(launch->global[2]),
    };
    char *device = device_words(launch->device);
    uint64_t key = hash_of(hash_of(0, device, strlen(device)), kernel->name, strlen(kernel->name));
    MIX(key, facts);
    Memory *memories = allocate(kernel->count * sizeof *memories);
    find_memories(kernel, memories);
    for (cl_uint at = 0; at < kernel->count; at++)
        MIX(key, memories[at].alias);
    free(memories);

    bool is_new;
    Tally *tally = tally_for(key, &is_new);
    if (tally && is_new) {
        char *name = hex_of(kernel->name, strlen(kernel->name));
        describe(tally,
                 "\"kernel\": \"%s\", \"source\": \"%016lx\", \"binary\": \"%016lx\", \"origin\": %d, "
                 "\"is_plain\": %d, \"device\": \"%s\", \"rank\": %u, \"global\": [%zu, %zu, %zu], "
                 "\"local\": [%zu, %zu, %zu]",
                 name, source, binary, origin_of(kernel->program), is_plain, device, launch->rank, launch->global[0],
                 launch->global[1], launch->global[2], launch->local[0], launch->local[1], launch->local[2]);
        free(name);
    }
    if (tally)
        note_values(kernel, tally);
    free(device);
    return tally;
}

/* The limit on disk */

static char *path_of(const Tally *tally, int number, const char *suffix)
{
    return text_of("%s/samples/%016lx-%d.%s", recording, (uint64_t)tally->key, number, suffix);
}

static void remove_files(const Tally *tally, int number)
{
    char *description = path_of(tally, number, "json"), *data = path_of(tally, number, "bin");
    unlink(description);
    unlink(data);
    free(description);
    free(data);
}

/* Removes the samples of a tally that has taken far less time. Returns false if there is none. */
static bool evict_for(const Tally *wanted)
{
    Tally *coldest = NULL;
    uint64_t total = 0;
    for (Tally *tally = table->tallies; tally < table->tallies + table->capacity; tally++) {
        bool has_samples = false;
        for (int number = 0; number < KEPT_SAMPLES; number++)
            has_samples |= tally->sample_bytes[number] != 0;
        if (has_samples)
            total += tally->nanoseconds;
        if (has_samples && tally != wanted && (!coldest || tally->nanoseconds < coldest->nanoseconds))
            coldest = tally;
    }
    const uint64_t least = coldest ? coldest->nanoseconds : 0;
    const bool is_cold = coldest && (2 * least < wanted->nanoseconds || 100 * least < total);
    if (!is_cold || atomic_exchange(&coldest->is_sampling, 1))
        return false;
    for (int number = 0; number < KEPT_SAMPLES; number++) {
        remove_files(coldest, number);
        table->used_bytes -= atomic_exchange(&coldest->sample_bytes[number], 0);
    }
    coldest->is_sampling = 0;
    return true;
}

/* Later samples leave half of the room to the first ones of kernels that are still to come. */
static bool reserve(const Tally *tally, uint64_t bytes, bool is_first)
{
    const uint64_t most = is_first ? table->most_bytes : table->most_bytes / 2;
    while (atomic_fetch_add(&table->used_bytes, bytes) + bytes > most) {
        table->used_bytes -= bytes;
        if (!is_first || bytes > most || !evict_for(tally))
            return false;
    }
    return true;
}

/* Reading the data */

static void measure(Memory *memory)
{
    ASK(clGetMemObjectInfo, memory->handle, CL_MEM_TYPE, memory->type);
    if (memory->type == CL_MEM_OBJECT_BUFFER) {
        memory->bytes = memory->region.size;
        return;
    }
    ASK(clGetImageInfo, memory->handle, CL_IMAGE_ELEMENT_SIZE, memory->bytes);
    for (int axis = 0; axis < 3; axis++) {
        ASK(clGetImageInfo, memory->handle, CL_IMAGE_WIDTH + axis, memory->shape[axis]);
        memory->bytes *= memory->shape[axis] = memory->shape[axis] ?: 1;
    }
}

/* The host may not read memory with CL_MEM_HOST_NO_ACCESS, but it may read a copy. */
static bool read_a_copy(cl_command_queue queue, const Memory *memory, void *host)
{
    cl_context context;
    if (!ASK(clGetCommandQueueInfo, queue, CL_QUEUE_CONTEXT, context))
        return false;
    cl_mem copy = CALL(clCreateBuffer, context, CL_MEM_READ_WRITE, memory->bytes, NULL, NULL);
    if (!copy)
        return false;
    cl_int status;
    if (memory->type == CL_MEM_OBJECT_BUFFER)
        status = CALL(clEnqueueCopyBuffer, queue, memory->handle, copy, 0, 0, memory->bytes, NO_EVENTS);
    else
        status = CALL(clEnqueueCopyImageToBuffer, queue, memory->handle, copy, ORIGIN, memory->shape, 0, NO_EVENTS);
    status = status ?: CALL(clFinish, queue);
    status = status ?: CALL(clEnqueueReadBuffer, queue, copy, true, 0, memory->bytes, host, NO_EVENTS);
    CALL(clReleaseMemObject, copy);
    return status == CL_SUCCESS;
}

static bool read_memory(cl_command_queue queue, const Memory *memory, void *host)
{
    cl_int status;
    if (memory->type == CL_MEM_OBJECT_BUFFER)
        status = CALL(clEnqueueReadBuffer, queue, memory->handle, true, 0, memory->bytes, host, NO_EVENTS);
    else
        status = CALL(clEnqueueReadImage, queue, memory->handle, true, ORIGIN, memory->shape, 0, 0, host, NO_EVENTS);
    return status == CL_SUCCESS || read_a_copy(queue, memory, host);
}

/* Saves each memory. After the launch, it saves only what has changed. */
static bool save_memories(Sample *sample, bool is_after)
{
    const Launch *launch = sample->launch;
    if (is_after && CALL(clFinish, launch->queue) != CL_SUCCESS)
        return false;
    for (cl_uint at = 0; at < launch->kernel->count; at++) {
        Memory *memory = &sample->memories[at];
        if (!memory->bytes)
            continue;
        if (!read_memory(launch->queue, memory, sample->scratch))
            return false;
        const uint64_t hash = hash_of(0, sample->scratch, memory->bytes);
        if (is_after && hash == memory->hash)
            continue;
        memory->hash = hash;
        memory->after = ftell(sample->data);
        if (!is_after)
            memory->before = memory->after;
        if (fwrite(sample->scratch, 1, memory->bytes, sample->data) != memory->bytes)
            return false;
    }
    return true;
}

/* The description */

static void print_memory(FILE *out, const Sample *sample, const Memory *memory)
{
    const Memory *first = &sample->memories[memory->alias];
    cl_uint type = 0, format[2] = {0};
    ASK(clGetMemObjectInfo, memory->handle, CL_MEM_TYPE, type);
    if (type != CL_MEM_OBJECT_BUFFER)
        ASK(clGetImageInfo, memory->handle, CL_IMAGE_FORMAT, format);
    fprintf(out, ", \"memory\": {\"key\": \"%016lx\", \"type\": %u, \"alias\": %u, \"format\": [%u, %u], ",
            (uint64_t)tally_of_memory(memory->handle)->key, type, memory->alias, format[0], format[1]);
    fprintf(out, "\"shape\": [%zu, %zu, %zu], \"bytes\": %zu, \"before\": %ld, \"after\": %ld, \"overlaps\": [",
            first->shape[0], first->shape[1], first->shape[2], first->bytes, first->before, first->after);
    const char *comma = "";
    for (const Memory *other = sample->memories; other < memory; other++) {
        const Relation relation = relation_of(other->region, memory->region);
        /* Two objects on the same bytes may still see them in different ways. */
        const bool are_buffers = type == CL_MEM_OBJECT_BUFFER && first->type == type;
        if (relation == OVERLAPPING || (relation == SAME && other->handle != memory->handle && !are_buffers)) {
            fprintf(out, "%s%td", comma, other - sample->memories);
            comma = ", ";
        }
    }
    fputs("]}", out);
}

static void print_argument(FILE *out, const Sample *sample, cl_uint at)
{
    const Argument *argument = &sample->launch->kernel->arguments[at];
    void *object = object_in(argument);
    fprintf(out, "{\"size\": %zu", argument->size);
    if (sample->memories[at].handle) {
        print_memory(out, sample, &sample->memories[at]);
    } else if (object && is_sampler(object)) {
        cl_uint modes[3] = {0};
        for (int mode = 0; mode < 3; mode++)
            ASK(clGetSamplerInfo, object, CL_SAMPLER_NORMALIZED_COORDS + mode, modes[mode]);
        fprintf(out, ", \"sampler\": [%u, %u, %u]", modes[0], modes[1], modes[2]);
    } else if (argument->kind == BYTES) {
        char *value = hex_of(argument->bytes, argument->size);
        fprintf(out, ", \"value\": \"%s\"", value);
        free(value);
    }
    fputs("}", out);
}

static void write_description(const Sample *sample)
{
    const Launch *launch = sample->launch;
    char *text = NULL, *path = path_of(sample->tally, sample->number, "json");
    size_t length;
    FILE *out = open_memstream(&text, &length);
    if (out) {
        fprintf(out, "{\"global\": [%zu, %zu, %zu], \"offset\": [%zu, %zu, %zu], \"arguments\": [", launch->global[0],
                launch->global[1], launch->global[2], launch->offset[0], launch->offset[1], launch->offset[2]);
        for (cl_uint at = 0; at < launch->kernel->count; at++) {
            fputs(at ? ",\n  " : "\n  ", out);
            print_argument(out, sample, at);
        }
        fputs("]}\n", out);
        if (fclose(out) == 0)
            write_file(path, text);
    }
    free(text);
    free(path);
}

/* A sample from its beginning to its end */

/* Returns -1 if this launch is not to be kept. */
static int sample_number(const Tally *tally)
{
    const uint64_t count = tally->count;
    /* If there was no room, or another thread was busy, it tries again each time the count doubles. */
    const bool has_doubled = !(count & (count - 1));
    for (int number = 0; number < KEPT_SAMPLES; number++)
        if (!tally->sample_bytes[number])
            return count == KEPT_LAUNCHES[number] || (count > KEPT_LAUNCHES[number] && has_doubled) ? number : -1;
    return -1;
}

static void close_sample(Sample *sample, bool is_whole)
{
    /* A sample takes a little room even without data. */
    const uint64_t bytes = is_whole ? ftell(sample->data) + 1 : 0;
    if (sample->data && fclose(sample->data))
        is_whole = false;
    if (is_whole)
        write_description(sample);
    else
        remove_files(sample->tally, sample->number);
    sample->tally->sample_bytes[sample->number] = is_whole ? bytes : 0;
    table->used_bytes -= sample->reserved - (is_whole ? bytes : 0);
    sample->tally->is_sampling = 0;
    free(sample->scratch);
    free(sample);
}

Sample *begin_sample(const Launch *launch, Tally *tally)
{
    const Kernel *kernel = launch->kernel;
    const bool may_have_a_source = kernel->build || binary_hash_of(kernel->program);
    if (!table->most_bytes || sample_number(tally) < 0 || !may_have_a_source || !has_plain_arguments(kernel))
        return NULL;
    if (!wait_until_ready(launch) || atomic_exchange(&tally->is_sampling, 1))
        return NULL;
    /* Another thread may have kept this sample meanwhile. */
    const int number = sample_number(tally);
    if (number < 0) {
        tally->is_sampling = 0;
        return NULL;
    }
    Sample *sample = allocate(sizeof *sample + kernel->count * sizeof(Memory));
    *sample = (Sample){.launch = launch, .tally = tally, .number = number};
    find_memories(kernel, sample->memories);
    size_t needed = 1, largest = 1;
    for (cl_uint at = 0; at < kernel->count; at++) {
        Memory *memory = &sample->memories[at];
        if (memory->handle && memory->alias == at)
            measure(memory);
        needed += 2 * memory->bytes;
        largest = memory->bytes > largest ? memory->bytes : largest;
    }
    /* Who gets the room depends on the times so far. */
    collect_times(false);
    if (reserve(tally, needed, number == 0)) {
        char *path = path_of(tally, number, "bin");
        const int file = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
        sample->reserved = needed;
        sample->data = file < 0 ? NULL : fdopen(file, "wb");
        sample->scratch = malloc(largest);
        free(path);
    }
    if (sample->data && sample->scratch && save_memories(sample, false))
        return sample;
    close_sample(sample, false);
    return NULL;
}

void end_sample(Sample *sample, bool was_enqueued)
{
    close_sample(sample, was_enqueued && save_memories(sample, true));
}
