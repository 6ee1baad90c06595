/* Runs a winner in place of a launch that meets its conditions.
 *
 * A winner is a file `WINNERS/KEY/NAME.cl`, where KEY is that of the source and options that it
 * stands for. Its first lines are comments with its conditions. programs/winners.py writes them.
 */

#include "layer.h"

#include <dirent.h>
#include <unistd.h>

enum { MOST_ARGUMENTS = 256, MOST_IDLE_KERNELS = 16 };
/* A variant keeps its ids in ints, as rewriting/launches.py says. */
static const size_t LONGEST_AXIS = ((size_t)1 << 31) - ((size_t)1 << 24);
/* By the number of axes. On a smaller part of its grid, a winner could leave most of the device idle. */
static const double LEAST_SHARE[] = {[1] = 0.25, [2] = 0.25, [3] = 0.125};

typedef struct {
    enum { ANYTHING, CONSTANT, READ, WRITTEN } use;
    /* For memory: the first argument that was the same memory in tuning. */
    unsigned alias;
    /* For a constant: its bytes. */
    unsigned size;
    unsigned long long value;
} Condition;

/* An axis of the winner's grid has `factor` work-items for each `merged` of the original's `source`. */
typedef struct {
    unsigned source;
    size_t merged, factor, local;
} Axis;

/* A winner on one device. */
typedef struct Compiled {
    cl_device_id device;
    bool is_its_device, was_built;
    cl_program program;
    /* A kernel holds its arguments, so each thread takes one for itself. */
    cl_kernel idle[MOST_IDLE_KERNELS];
    int idle_count;
    struct Compiled *next;
} Compiled;

typedef struct Winner {
    char *file, *source, *kernel, *device, *options;
    /* The original launch in tuning. */
    unsigned rank, count;
    size_t global[3], local[3];
    Condition conditions[MOST_ARGUMENTS];
    bool has_constants;
    /* Whether the original's offset, and then its global size, follow the original's arguments. */
    unsigned takes_offset, takes_grid;
    Axis grid[3];
    /* Guards `compiled`. Threads wait here while one of them builds. */
    pthread_mutex_t lock;
    Compiled *compiled;
    /* The outcomes that CLTUNE_VERBOSE has shown, as bits. */
    atomic_uint shown;
    struct Winner *next;
} Winner;

typedef enum {
    RUNS, OTHER_DEVICE, OTHER_GROUP, OTHER_SIZE, OFFSET, ODD_ARGUMENT, OTHER_VALUE, ALIASED, NOT_BUILT, REFUSED
} Outcome;

static const char *const OUTCOMES[] = {
    [RUNS] = "runs",
    [OTHER_DEVICE] = "is for another device or driver",
    [OTHER_GROUP] = "is for another local size or number of axes",
    [OTHER_SIZE] = "was tuned for a larger or differently shaped launch",
    [OFFSET] = "is for launches with no offset",
    [ODD_ARGUMENT] = "needs each argument to be set with clSetKernelArg, with no error",
    [OTHER_VALUE] = "is for other values of its integer arguments",
    [ALIASED] = "needs arguments that do not overlap",
    [NOT_BUILT] = "cannot be built inside a callback",
    [REFUSED] = "was refused by the driver",
};

/* Reading the files */

/* The rest of the first line that starts with `// NAME `, or NULL. */
static char *field(const char *source, const char *name)
{
    char *start = text_of("\n// %s ", name);
    const char *found = strstr(source, start), *value = found ? found + strlen(start) : NULL;
    free(start);
    return value ? text_of("%.*s", (int)strcspn(value, "\n"), value) : NULL;
}

static bool read_launch(Winner *winner)
{
    char *line = field(winner->source, "launch");
    const bool is_whole = line && sscanf(line, "rank=%u arguments=%u takes_offset=%u takes_grid=%u", &winner->rank,
                                         &winner->count, &winner->takes_offset, &winner->takes_grid) == 4;
    free(line);
    return is_whole && winner->rank >= 1 && winner->rank <= 3 && winner->count <= MOST_ARGUMENTS;
}

static bool read_axis(Winner *winner, unsigned at)
{
    char *name = text_of("axis %u", at), *line = field(winner->source, name);
    Axis *axis = &winner->grid[at];
    const bool is_whole =
        line && sscanf(line, "global=%zu local=%zu source=%u merged=%zu factor=%zu new_local=%zu", &winner->global[at],
                       &winner->local[at], &axis->source, &axis->merged, &axis->factor, &axis->local) == 6;
    free(line);
    free(name);
    return is_whole && winner->global[at] && axis->source < winner->rank && axis->merged && axis->factor;
}

static bool read_condition(Winner *winner, unsigned at)
{
    char *name = text_of("argument %u", at), *line = field(winner->source, name);
    Condition *condition = &winner->conditions[at];
    if (line && sscanf(line, "constant bytes=%u value=%llu", &condition->size, &condition->value) == 2)
        condition->use = CONSTANT;
    else if (line && sscanf(line, "read alias=%u", &condition->alias) == 1)
        condition->use = READ;
    else if (line && sscanf(line, "written alias=%u", &condition->alias) == 1)
        condition->use = WRITTEN;
    winner->has_constants |= condition->use == CONSTANT;
    const bool is_whole = line && (condition->use != ANYTHING || !strcmp(line, "anything"));
    free(line);
    free(name);
    return is_whole && condition->size <= sizeof condition->value;
}

static Winner *read_winner(const char *folder, const char *file)
{
    static const char start[] = "// cltune winner, format 1\n";
    char *path = text_of("%s/%s", folder, file);
    Winner *winner = allocate(sizeof *winner);
    pthread_mutex_init(&winner->lock, NULL);
    winner->file = path;
    winner->source = read_file(path) ?: text_of("%s", "");
    winner->kernel = field(winner->source, "kernel");
    winner->device = field(winner->source, "device");
    winner->options = field(winner->source, "options");
    bool is_whole = !strncmp(winner->source, start, strlen(start)) && read_launch(winner);
    for (unsigned at = 0; is_whole && at < winner->rank; at++)
        is_whole = read_axis(winner, at);
    for (unsigned at = 0; is_whole && at < winner->count; at++)
        is_whole = read_condition(winner, at);
    if (is_whole && winner->kernel && winner->device && winner->options)
        return winner;
    free_winners(winner);
    return NULL;
}

static int is_a_winner(const struct dirent *entry)
{
    const char *suffix = strrchr(entry->d_name, '.');
    return suffix && !strcmp(suffix, ".cl");
}

Winner *load_winners(uint64_t key)
{
    char *folder = text_of("%s/%016lx", winners, key);
    struct dirent **entries = NULL;
    Winner *first = NULL;
    /* In order, so that a tie between two winners always ends the same way. */
    for (int at = scandir(folder, &entries, is_a_winner, versionsort) - 1; at >= 0; at--) {
        Winner *winner = read_winner(folder, entries[at]->d_name);
        if (winner) {
            winner->next = first;
            first = winner;
        }
        free(entries[at]);
    }
    free(entries);
    free(folder);
    return first;
}

void free_winners(Winner *winner)
{
    for (Winner *next; winner; winner = next) {
        while (winner->compiled) {
            Compiled *compiled = winner->compiled;
            for (int at = 0; at < compiled->idle_count; at++)
                CALL(clReleaseKernel, compiled->idle[at]);
            if (compiled->program)
                CALL(clReleaseProgram, compiled->program);
            winner->compiled = compiled->next;
            free(compiled);
        }
        next = winner->next;
        pthread_mutex_destroy(&winner->lock);
        free(winner->file);
        free(winner->source);
        free(winner->kernel);
        free(winner->device);
        free(winner->options);
        free(winner);
    }
}

bool has_winner(const Build *build, const char *kernel)
{
    for (const Winner *winner = build ? build->winners : NULL; winner; winner = winner->next)
        if (!strcmp(winner->kernel, kernel))
            return true;
    return false;
}

/* The conditions */

/* The caller holds the winner's lock. */
static Compiled *compiled_for(Winner *winner, cl_device_id device)
{
    Compiled *compiled = winner->compiled;
    while (compiled && compiled->device != device)
        compiled = compiled->next;
    if (!compiled) {
        char *words = device_words(device);
        compiled = allocate(sizeof *compiled);
        *compiled = (Compiled){.device = device, .next = winner->compiled};
        compiled->is_its_device = !strcmp(words, winner->device);
        winner->compiled = compiled;
        free(words);
    }
    return compiled;
}

static Outcome check_device(Winner *winner, const Launch *launch)
{
    const Build *build = launch->kernel->build;
    bool is_in_the_build = !build->device_count;
    for (cl_uint at = 0; at < build->device_count; at++)
        is_in_the_build |= build->devices[at] == launch->device;
    pthread_mutex_lock(&winner->lock);
    const Compiled *compiled = compiled_for(winner, launch->device);
    Outcome outcome = RUNS;
    if (!is_in_the_build || !compiled->is_its_device)
        outcome = OTHER_DEVICE;
    else if (compiled->was_built && !compiled->program)
        outcome = REFUSED;
    else if (!compiled->was_built && is_in_a_callback)
        outcome = NOT_BUILT;
    pthread_mutex_unlock(&winner->lock);
    return outcome;
}

static Outcome check_grid(const Winner *winner, const Launch *launch)
{
    if (launch->rank != winner->rank)
        return OTHER_GROUP;
    double share = 1;
    for (unsigned axis = 0; axis < winner->rank; axis++) {
        const size_t global = launch->global[axis], local = launch->local[axis], offset = launch->offset[axis];
        if (local != winner->local[axis])
            return OTHER_GROUP;
        if (offset && !winner->takes_offset)
            return OFFSET;
        if (global > LONGEST_AXIS || offset > LONGEST_AXIS - global || (local && global % local))
            return OTHER_SIZE;
        if (global < winner->global[axis])
            share *= (double)global / winner->global[axis];
    }
    return share < LEAST_SHARE[winner->rank] ? OTHER_SIZE : RUNS;
}

static Outcome check_arguments(const Winner *winner, const Kernel *kernel)
{
    if (kernel->count != winner->count || !has_plain_arguments(kernel))
        return ODD_ARGUMENT;
    for (unsigned at = 0; at < winner->count; at++) {
        const Argument *argument = &kernel->arguments[at];
        const Condition *condition = &winner->conditions[at];
        unsigned long long value = 0;
        if (condition->use != CONSTANT)
            continue;
        if (argument->kind != BYTES || argument->size != condition->size)
            return OTHER_VALUE;
        memcpy(&value, argument->bytes, argument->size);
        if (value != condition->value)
            return OTHER_VALUE;
    }
    return RUNS;
}

static Outcome check_aliasing(const Winner *winner, const Kernel *kernel)
{
    Region regions[winner->count + 1];
    for (unsigned at = 0; at < winner->count; at++) {
        const Condition *own = &winner->conditions[at];
        const bool is_memory = own->use == READ || own->use == WRITTEN;
        cl_mem memory = is_memory ? object_in(&kernel->arguments[at]) : NULL;
        regions[at] = (Region){0};
        if (memory && !find_region(memory, &regions[at]))
            return ODD_ARGUMENT;
        for (unsigned before = 0; memory && before < at; before++) {
            const Condition *other = &winner->conditions[before];
            const Relation relation = relation_of(regions[at], regions[before]);
            const bool is_as_in_tuning = relation == SAME && own->alias == other->alias;
            if (relation != APART && !is_as_in_tuning && (own->use == WRITTEN || other->use == WRITTEN))
                return ALIASED;
        }
    }
    return RUNS;
}

static void show(Winner *winner, Outcome outcome)
{
    const unsigned bit = 1u << outcome;
    if (is_verbose && !(atomic_fetch_or(&winner->shown, bit) & bit))
        fprintf(stderr, "cltune: the winner %s %s%s\n", basename(winner->file),
                outcome == RUNS ? "" : "is skipped, because it ", OUTCOMES[outcome]);
}

static double distance(const Winner *winner, const Launch *launch)
{
    double factor = 1;
    for (unsigned axis = 0; axis < winner->rank; axis++) {
        const double ratio = (double)launch->global[axis] / winner->global[axis];
        factor *= ratio > 1 ? ratio : 1 / ratio;
    }
    return factor;
}

/* The nearest tuned size goes first, and then a winner with constants. */
static bool is_better(const Winner *winner, const Winner *other, const Launch *launch)
{
    const double own = distance(winner, launch), others = distance(other, launch);
    return own < others || (own == others && winner->has_constants && !other->has_constants);
}

static Winner *choose(const Launch *launch)
{
    const Kernel *kernel = launch->kernel;
    Winner *best = NULL;
    for (Winner *winner = kernel->build ? kernel->build->winners : NULL; winner; winner = winner->next) {
        if (strcmp(winner->kernel, kernel->name))
            continue;
        Outcome outcome = check_grid(winner, launch);
        if (outcome == RUNS && best && !is_better(winner, best, launch))
            continue;
        if (outcome == RUNS)
            outcome = check_arguments(winner, kernel);
        if (outcome == RUNS)
            outcome = check_device(winner, launch);
        if (outcome == RUNS)
            outcome = check_aliasing(winner, kernel);
        if (outcome == RUNS)
            best = winner;
        else
            show(winner, outcome);
    }
    return best;
}

/* Running one */

/* Returns NULL if there is no program, or if it does not build. */
static cl_program built(cl_program program, const Winner *winner, cl_device_id device)
{
    if (!program || CALL(clBuildProgram, program, 1, &device, winner->options, NULL, NULL) == CL_SUCCESS)
        return program;
    CALL(clReleaseProgram, program);
    return NULL;
}

/* The file has the binary's hash, and then the binary. A damaged one could crash a driver. */
static cl_program from_binary(const char *path, cl_context context, cl_device_id device)
{
    uint64_t hash;
    size_t size = 0;
    char *bytes = read_bytes(path, &size);
    cl_program program = NULL;
    if (bytes && size > sizeof hash) {
        const unsigned char *binary = (unsigned char *)bytes + sizeof hash;
        size -= sizeof hash;
        memcpy(&hash, bytes, sizeof hash);
        if (hash == hash_of(0, binary, size))
            program = CALL(clCreateProgramWithBinary, context, 1, &device, &size, &binary, NULL, NULL);
    }
    free(bytes);
    return program;
}

static void save_binary(const char *path, cl_program program)
{
    uint64_t hash;
    size_t size = 0;
    /* The query fails in a context of several devices. */
    if (access(winners, W_OK) || !ASK(clGetProgramInfo, program, CL_PROGRAM_BINARY_SIZES, size) || !size)
        return;
    unsigned char *bytes = allocate(sizeof hash + size), *binary = bytes + sizeof hash;
    if (ASK(clGetProgramInfo, program, CL_PROGRAM_BINARIES, binary)) {
        hash = hash_of(0, binary, size);
        memcpy(bytes, &hash, sizeof hash);
        write_bytes(path, bytes, sizeof hash + size);
    }
    free(bytes);
}

/* Even from a driver's own cache, a build from source takes 25 ms, and one from a binary 1 ms. */
static cl_program build_winner(const Winner *winner, const Launch *launch)
{
    cl_context context;
    const char *source = winner->source;
    if (!ASK(clGetKernelInfo, launch->kernel->handle, CL_KERNEL_CONTEXT, context))
        return NULL;
    char *path = text_of("%s.%016lx.bin", winner->file, hash_of(0, source, strlen(source)));
    cl_program program = built(from_binary(path, context, launch->device), winner, launch->device);
    if (!program) {
        program = built(CALL(clCreateProgramWithSource, context, 1, &source, NULL, NULL), winner, launch->device);
        if (program)
            save_binary(path, program);
    }
    free(path);
    return program;
}

static cl_kernel take_kernel(Winner *winner, const Launch *launch)
{
    cl_kernel kernel = NULL;
    pthread_mutex_lock(&winner->lock);
    Compiled *compiled = compiled_for(winner, launch->device);
    if (!compiled->was_built)
        compiled->program = build_winner(winner, launch);
    compiled->was_built = true;
    if (compiled->idle_count)
        kernel = compiled->idle[--compiled->idle_count];
    else if (compiled->program)
        kernel = CALL(clCreateKernel, compiled->program, winner->kernel, NULL);
    pthread_mutex_unlock(&winner->lock);
    return kernel;
}

static void return_kernel(Winner *winner, const Launch *launch, cl_kernel kernel)
{
    pthread_mutex_lock(&winner->lock);
    Compiled *compiled = compiled_for(winner, launch->device);
    const bool has_room = compiled->idle_count < MOST_IDLE_KERNELS;
    if (has_room)
        compiled->idle[compiled->idle_count++] = kernel;
    pthread_mutex_unlock(&winner->lock);
    if (!has_room)
        CALL(clReleaseKernel, kernel);
}

static bool set_arguments(const Winner *winner, const Launch *launch, cl_kernel kernel)
{
    cl_uint at = 0;
    cl_int failures = 0;
    for (; at < winner->count; at++) {
        const Argument *argument = &launch->kernel->arguments[at];
        failures |= CALL(clSetKernelArg, kernel, at, argument->size, argument->kind == BYTES ? argument->bytes : NULL);
    }
    for (unsigned axis = 0; winner->takes_offset && axis < winner->rank; axis++)
        failures |= CALL(clSetKernelArg, kernel, at++, sizeof(cl_int), &(cl_int){launch->offset[axis]});
    for (unsigned axis = 0; winner->takes_grid && axis < winner->rank; axis++)
        failures |= CALL(clSetKernelArg, kernel, at++, sizeof(cl_int), &(cl_int){launch->global[axis]});
    return !failures;
}

static size_t ceil_div(size_t length, size_t step)
{
    return (length + step - 1) / step;
}

bool enqueue_winner(const Launch *launch, cl_event *event)
{
    Winner *winner = choose(launch);
    if (!winner)
        return false;
    size_t global[3], local[3] = {0};
    for (unsigned at = 0; at < winner->rank; at++) {
        const Axis *axis = &winner->grid[at];
        local[at] = axis->local;
        global[at] = ceil_div(launch->global[axis->source], axis->merged) * axis->factor;
        if (local[at])
            global[at] = ceil_div(global[at], local[at]) * local[at];
    }
    cl_kernel kernel = take_kernel(winner, launch);
    const bool is_enqueued = kernel && set_arguments(winner, launch, kernel) &&
                             CALL(clEnqueueNDRangeKernel, launch->queue, kernel, winner->rank, NULL, global,
                                  local[0] ? local : NULL, launch->waits, launch->wait_list, event) == CL_SUCCESS;
    if (kernel)
        return_kernel(winner, launch, kernel);
    show(winner, is_enqueued ? RUNS : REFUSED);
    return is_enqueued;
}
