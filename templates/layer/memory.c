/* Buffers, images and samplers: where their bytes are, which call made them, and their flags. */

#include "layer.h"

#include <dlfcn.h>
#include <execinfo.h>
#include <link.h>
#include <unistd.h>

/* While recording, the tally of each buffer and image, and a mark for each sampler. An entry stays
 * after its object is gone, until the driver gives that handle to the next one.
 */
static Map objects;
static char sampler_mark;
/* The buffers to which the layer has added CL_MEM_ALLOC_HOST_PTR. */
static Map flagged;
static bool adds_flags;
/* All users of a library make their buffers at the same place in it. This tells them apart. */
static uint64_t program_hash;

Tally *tally_of_memory(const void *object)
{
    void *value = locked_get(&objects, object);
    return value == &sampler_mark ? NULL : value;
}

bool is_sampler(const void *object)
{
    return locked_get(&objects, object) == &sampler_mark;
}

static cl_mem parent_of(cl_mem memory)
{
    cl_mem parent = NULL;
    return ASK(clGetMemObjectInfo, memory, CL_MEM_ASSOCIATED_MEMOBJECT, parent) ? parent : NULL;
}

bool find_region(cl_mem memory, Region *region)
{
    cl_mem parent = parent_of(memory);
    cl_uint type = CL_MEM_OBJECT_BUFFER;
    void *host = NULL;
    if (parent && !ASK(clGetMemObjectInfo, memory, CL_MEM_TYPE, type))
        return false;
    /* An image that is made from a buffer counts as all of that buffer. */
    if (type != CL_MEM_OBJECT_BUFFER)
        return find_region(parent, region);
    *region = (Region){.buffer = parent ?: memory};
    if (parent && !ASK(clGetMemObjectInfo, memory, CL_MEM_OFFSET, region->start))
        return false;
    if (!ASK(clGetMemObjectInfo, region->buffer, CL_MEM_HOST_PTR, host))
        return false;
    /* Two buffers can wrap the same memory of the host. */
    if (host)
        *region = (Region){.start = (size_t)host + region->start};
    return ASK(clGetMemObjectInfo, memory, CL_MEM_SIZE, region->size);
}

Relation relation_of(Region one, Region other)
{
    const bool is_before = one.start + one.size <= other.start, is_after = other.start + other.size <= one.start;
    if (one.buffer != other.buffer || is_before || is_after)
        return APART;
    return one.start == other.start && one.size == other.size ? SAME : OVERLAPPING;
}

/* The call that makes a buffer */

typedef struct {
    char file[PATH_MAX];
    /* Where in that file the call is, and the call that led to it. Many programs have a helper. */
    uintptr_t address, outer_address;
} Place;

static void find_caller(Place *place)
{
    void *frames[12];
    const int count = backtrace(frames, sizeof frames / sizeof *frames);
    *place = (Place){0};
    for (int at = 0; at < count && !place->outer_address; at++) {
        Dl_info found;
        struct link_map *library;
        if (!dladdr1(frames[at], &found, (void **)&library, RTLD_DL_LINKMAP))
            continue;
        const char *name = basename(library->l_name);
        const uintptr_t address = (uintptr_t)frames[at] - 1 - library->l_addr;
        if (place->address) {
            place->outer_address = address;
        } else if (!strstr(name, "cltune") && !strstr(name, "libOpenCL") && !strstr(name, "san.so")) {
            place->address = address;
            /* The program itself has no name there. */
            if (!realpath(*name ? library->l_name : "/proc/self/exe", place->file))
                *place->file = 0;
        }
    }
}

/* The same for each buffer that one call makes with these flags, at about this size. */
static uint64_t key_of_buffer(const Place *place, cl_ulong flags, size_t size)
{
    const char *name = basename(place->file);
    const uint64_t facts[] = {program_hash, place->address, place->outer_address, flags, octave(size)};
    uint64_t key = hash_of(0, name, strlen(name));
    return MIX(key, facts);
}

static cl_mem recorded(cl_mem memory, cl_ulong flags, uint64_t started)
{
    size_t size = 0;
    cl_uint type = 0;
    if (!recording || !memory || !ASK(clGetMemObjectInfo, memory, CL_MEM_SIZE, size) ||
        !ASK(clGetMemObjectInfo, memory, CL_MEM_TYPE, type))
        return memory;
    const uint64_t nanoseconds = nanoseconds_now() - started;
    Place place;
    bool is_new;
    find_caller(&place);
    Tally *tally = tally_for(key_of_buffer(&place, flags, size), &is_new);
    if (tally && is_new) {
        char *file = hex_of(place.file, strlen(place.file));
        describe(tally, "\"memory\": %u, \"flags\": %lu, \"file\": \"%s\", \"address\": %lu", type, flags, file,
                 place.address);
        free(file);
    }
    if (tally)
        tally->bytes += size;
    count_call(tally, nanoseconds);
    locked_set(&objects, memory, tally);
    return memory;
}

/* Adding CL_MEM_ALLOC_HOST_PTR. It only says where the memory is, so it cannot change a result. */

static bool gains_by_the_flag(cl_context context, cl_ulong flags, size_t size)
{
    cl_device_id device;
    /* The query fails in a context of several devices. */
    if (!adds_flags || (flags & (CL_MEM_USE_HOST_PTR | CL_MEM_ALLOC_HOST_PTR)) ||
        !ASK(clGetContextInfo, context, CL_CONTEXT_DEVICES, device))
        return false;
    Place place;
    find_caller(&place);
    char *path = text_of("%s/buffers/%016lx", winners, key_of_buffer(&place, flags, size));
    /* The file has a line for each device on which the flag pays. */
    char *devices = read_file(path), *words = devices ? device_words(device) : NULL, *rest = devices;
    bool gains = false;
    for (char *line; (line = strsep(&rest, "\n"));)
        gains |= !strcmp(line, words);
    free(words);
    free(devices);
    free(path);
    return gains;
}

static void forget_flag(cl_mem memory, void *unused)
{
    (void)unused;
    locked_set(&flagged, memory, NULL);
}

static cl_mem on_clCreateBuffer(cl_context context, cl_ulong flags, size_t size, void *host, cl_int *status)
{
    const bool gains = gains_by_the_flag(context, flags, size);
    const uint64_t started = nanoseconds_now();
    cl_mem memory = gains ? CALL(clCreateBuffer, context, flags | CL_MEM_ALLOC_HOST_PTR, size, host, status) : NULL;
    if (!memory)
        return recorded(CALL(clCreateBuffer, context, flags, size, host, status), flags, started);
    if (CALL(clSetMemObjectDestructorCallback, memory, forget_flag, NULL) == CL_SUCCESS)
        locked_set(&flagged, memory, memory);
    Tally *tally = tally_of_memory(recorded(memory, flags, started));
    if (tally)
        tally->swapped++;
    return memory;
}

/* The program sees the flags that it gave. */
static cl_int on_clGetMemObjectInfo(cl_mem memory, QUERY)
{
    const cl_int status = CALL(clGetMemObjectInfo, memory, what, room, answer, length);
    if (status == CL_SUCCESS && what == CL_MEM_FLAGS && answer && locked_get(&flagged, parent_of(memory) ?: memory))
        *(cl_ulong *)answer &= ~(cl_ulong)CL_MEM_ALLOC_HOST_PTR;
    return status;
}

/* The other ways to make an object matter only to a recording. */

static cl_mem on_clCreateBufferWithProperties(cl_context context, const cl_ulong *properties, cl_ulong flags,
                                              size_t size, void *host, cl_int *status)
{
    const uint64_t started = nanoseconds_now();
    return recorded(CALL(clCreateBufferWithProperties, context, properties, flags, size, host, status), flags, started);
}

static cl_mem on_clCreateSubBuffer(cl_mem parent, cl_ulong flags, cl_uint kind, const void *part, cl_int *status)
{
    cl_mem memory = CALL(clCreateSubBuffer, parent, flags, kind, part, status);
    if (memory)
        locked_set(&objects, memory, tally_of_memory(parent));
    return memory;
}

static cl_mem on_clCreateImage(cl_context context, cl_ulong flags, const void *format, const void *shape, void *host,
                               cl_int *status)
{
    const uint64_t started = nanoseconds_now();
    return recorded(CALL(clCreateImage, context, flags, format, shape, host, status), flags, started);
}

static cl_mem on_clCreateImageWithProperties(cl_context context, const cl_ulong *properties, cl_ulong flags,
                                             const void *format, const void *shape, void *host, cl_int *status)
{
    const uint64_t started = nanoseconds_now();
    cl_mem image = CALL(clCreateImageWithProperties, context, properties, flags, format, shape, host, status);
    return recorded(image, flags, started);
}

static cl_mem on_clCreateImage2D(cl_context context, cl_ulong flags, const void *format, size_t width, size_t height,
                                 size_t pitch, void *host, cl_int *status)
{
    const uint64_t started = nanoseconds_now();
    return recorded(CALL(clCreateImage2D, context, flags, format, width, height, pitch, host, status), flags, started);
}

static cl_mem on_clCreateImage3D(cl_context context, cl_ulong flags, const void *format, size_t width, size_t height,
                                 size_t depth, size_t pitch, size_t slice, void *host, cl_int *status)
{
    const uint64_t started = nanoseconds_now();
    cl_mem image = CALL(clCreateImage3D, context, flags, format, width, height, depth, pitch, slice, host, status);
    return recorded(image, flags, started);
}

static cl_sampler marked(cl_sampler sampler)
{
    if (sampler)
        locked_set(&objects, sampler, &sampler_mark);
    return sampler;
}

static cl_sampler on_clCreateSampler(cl_context context, cl_uint normalized, cl_uint addressing, cl_uint filter,
                                     cl_int *status)
{
    return marked(CALL(clCreateSampler, context, normalized, addressing, filter, status));
}

static cl_sampler on_clCreateSamplerWithProperties(cl_context context, const cl_ulong *properties, cl_int *status)
{
    return marked(CALL(clCreateSamplerWithProperties, context, properties, status));
}

/* A hash of the program's name. For Python, that of its script. */
static uint64_t hash_of_the_program(void)
{
    char words[4096] = "";
    FILE *file = fopen("/proc/self/cmdline", "re");
    if (file) {
        (void)!fread(words, 1, sizeof words - 2, file);
        fclose(file);
    }
    const char *name = words;
    if (!strncmp(basename(name), "python", strlen("python")))
        do
            name += strlen(name) + 1;
        while (*name == '-');
    return hash_of(0, basename(name), strlen(basename(name)));
}

void hook_memory(void **hooks)
{
    program_hash = hash_of_the_program();
    char *folder = winners ? text_of("%s/buffers", winners) : NULL;
    adds_flags = folder && access(folder, X_OK) == 0;
    free(folder);
    if (adds_flags || recording)
        HOOK(clCreateBuffer);
    if (adds_flags)
        HOOK(clGetMemObjectInfo);
    if (!recording)
        return;
    HOOK(clCreateBufferWithProperties);
    HOOK(clCreateSubBuffer);
    HOOK(clCreateImage);
    HOOK(clCreateImageWithProperties);
    HOOK(clCreateImage2D);
    HOOK(clCreateImage3D);
    HOOK(clCreateSampler);
    HOOK(clCreateSamplerWithProperties);
}
