/* Follows each program from its source to its build.
 *
 * A binary stands for a source if the program took it from a build of that source, or if it built
 * that source when the layer refused the binary. For each such binary, the file `binaries/HASH`
 * holds the source's key.
 */

#include "layer.h"

#include <unistd.h>

struct Program {
    cl_program handle;
    /* Those of the program's owner, and one for each kernel. */
    int references;
    /* As it was given. NULL if it has none. */
    char *source;
    /* After clCompileProgram, these two wait for clLinkProgram. */
    char *compiled_source, *compiled_options;
    /* For a binary: its hash, and the key of its source or 0. */
    uint64_t binary_hash, known_key;
    Origin origin;
    Build *build;
};

static Map programs;
/* The hash of the binary that this thread was refused last, until it builds a source. */
static _Thread_local uint64_t refused;

static char *binary_path(uint64_t hash)
{
    return text_of("%s/binaries/%016lx", winners ?: recording, hash);
}

static void note_binary(uint64_t hash, uint64_t key)
{
    char *path = binary_path(hash), *text = text_of("%016lx\n", key);
    write_file(path, text);
    free(text);
    free(path);
}

static Program *add_program(cl_program handle, Origin origin)
{
    Program *program = allocate(sizeof *program);
    *program = (Program){.handle = handle, .references = 1, .origin = origin};
    locked_set(&programs, handle, program);
    return program;
}

static Program *find_program(cl_program handle)
{
    return locked_get(&programs, handle);
}

Program *hold_program(cl_program handle)
{
    pthread_mutex_lock(&state_lock);
    Program *program = map_get(&programs, handle);
    if (program)
        program->references++;
    pthread_mutex_unlock(&state_lock);
    return program;
}

/* Returns the build that it replaces, which the caller must drop. */
static Build *set_build(Program *program, Build *build)
{
    pthread_mutex_lock(&state_lock);
    Build *old = program->build;
    program->build = build;
    pthread_mutex_unlock(&state_lock);
    return old;
}

Build *hold_build(const Program *program)
{
    pthread_mutex_lock(&state_lock);
    Build *build = program ? program->build : NULL;
    if (build)
        build->references++;
    pthread_mutex_unlock(&state_lock);
    return build;
}

void drop_build(Build *build)
{
    if (build && --build->references == 0) {
        free_winners(build->winners);
        free(build->devices);
        free(build);
    }
}

void drop_program(Program *program)
{
    if (!program)
        return;
    pthread_mutex_lock(&state_lock);
    const bool is_last = --program->references == 0;
    if (is_last)
        map_set(&programs, program->handle, NULL);
    pthread_mutex_unlock(&state_lock);
    if (is_last) {
        drop_build(program->build);
        free(program->source);
        free(program->compiled_source);
        free(program->compiled_options);
        free(program);
    }
}

Origin origin_of(const Program *program)
{
    return program ? program->origin : FROM_ELSEWHERE;
}

uint64_t binary_hash_of(const Program *program)
{
    return program ? program->binary_hash : 0;
}

static Build *new_build(uint64_t key, cl_uint device_count, const cl_device_id *devices)
{
    if (!key)
        return NULL;
    Build *build = allocate(sizeof *build);
    build->references = 1;
    build->key = key;
    build->device_count = devices ? device_count : 0;
    build->devices = allocate(build->device_count * sizeof *devices);
    for (cl_uint at = 0; at < build->device_count; at++)
        build->devices[at] = devices[at];
    build->winners = winners ? load_winners(key) : NULL;
    return build;
}

/* Returns the key of a whole source and its options. A recording keeps both under that key. */
static uint64_t key_of(const char *source, const char *options)
{
    if (!source)
        return 0;
    char *plain = plain_options(options), *text = text_of("%s\n%s", plain, source);
    const uint64_t key = hash_of(0, text, strlen(text));
    if (recording) {
        char *path = text_of("%s/sources/%016lx", recording, key);
        if (access(path, F_OK))
            write_file(path, text);
        free(path);
    }
    if (refused)
        note_binary(refused, key);
    refused = 0;
    free(text);
    free(plain);
    return key;
}

static void count_build(uint64_t started)
{
    bool is_new;
    Tally *tally = recording ? tally_for(hash_of(0, "build", 5), &is_new) : NULL;
    if (tally && is_new)
        describe(tally, "\"build\": true");
    count_call(tally, nanoseconds_now() - started);
}

static cl_program on_clCreateProgramWithSource(cl_context context, cl_uint count, const char **parts,
                                               const size_t *lengths, cl_int *status)
{
    cl_program handle = CALL(clCreateProgramWithSource, context, count, parts, lengths, status);
    char *source = NULL;
    size_t length;
    FILE *out = handle ? open_memstream(&source, &length) : NULL;
    if (!out)
        return handle;
    for (cl_uint at = 0; at < count; at++)
        fwrite(parts[at], 1, lengths && lengths[at] ? lengths[at] : strlen(parts[at]), out);
    /* Many programs count the final zero. Drivers differ in what they make of text after one. */
    bool is_plain = fclose(out) == 0;
    for (size_t at = is_plain ? strlen(source) : length; at < length; at++)
        is_plain &= !source[at];
    if (is_plain)
        add_program(handle, FROM_SOURCE)->source = source;
    else
        free(source);
    return handle;
}

static cl_int on_clBuildProgram(cl_program handle, cl_uint device_count, const cl_device_id *devices,
                                const char *options, program_callback notify, void *data)
{
    Program *program = hold_program(handle);
    if (program) {
        char *all = all_options(options);
        char *source = program->source ? whole_source(program->source, all, NULL, 0) : NULL;
        const uint64_t key = source ? key_of(source, all) : program->known_key;
        /* The callback may create kernels before the driver returns. */
        drop_build(set_build(program, new_build(key, device_count, devices)));
        free(source);
        free(all);
    }
    const uint64_t started = nanoseconds_now();
    const cl_int status = CALL(clBuildProgram, handle, device_count, devices, options, notify, data);
    count_build(started);
    if (program && status != CL_SUCCESS)
        drop_build(set_build(program, NULL));
    drop_program(program);
    return status;
}

static cl_int on_clCompileProgram(cl_program handle, cl_uint device_count, const cl_device_id *devices,
                                  const char *options, cl_uint header_count, const cl_program *header_programs,
                                  const char **names, program_callback notify, void *data)
{
    Program *program = find_program(handle);
    if (program && program->source) {
        Header *headers = allocate(header_count * sizeof *headers);
        bool is_known = !header_count || (header_programs && names);
        for (cl_uint at = 0; is_known && at < header_count; at++) {
            const Program *header = find_program(header_programs[at]);
            headers[at] = (Header){names[at], header ? header->source : NULL};
            is_known = headers[at].name && headers[at].text;
        }
        /* A second compile may be for another device, with other options. */
        is_known &= !program->compiled_options;
        free(program->compiled_source);
        free(program->compiled_options);
        char *all = program->compiled_options = all_options(options);
        program->compiled_source = is_known ? whole_source(program->source, all, headers, header_count) : NULL;
        free(headers);
    }
    const uint64_t started = nanoseconds_now();
    const cl_int status = CALL(clCompileProgram, handle, device_count, devices, options, header_count, header_programs,
                               names, notify, data);
    count_build(started);
    return status;
}

static cl_program on_clLinkProgram(cl_context context, cl_uint device_count, const cl_device_id *devices,
                                   const char *options, cl_uint count, const cl_program *parts,
                                   program_callback notify, void *data, cl_int *status)
{
    const Program *part = count == 1 && parts && !notify ? find_program(parts[0]) : NULL;
    const uint64_t started = nanoseconds_now();
    cl_program handle =
        CALL(clLinkProgram, context, device_count, devices, options, count, parts, notify, data, status);
    count_build(started);
    if (handle && part && part->compiled_source) {
        char *both = text_of("%s %s", part->compiled_options, options ?: "");
        Build *build = new_build(key_of(part->compiled_source, both), device_count, devices);
        set_build(add_program(handle, FROM_SOURCE), build);
        free(both);
    }
    return handle;
}

static uint64_t key_of_binary(uint64_t hash)
{
    char *path = binary_path(hash), *text = read_file(path);
    const uint64_t key = text ? strtoull(text, NULL, 16) : 0;
    free(text);
    free(path);
    return key;
}

static cl_program on_clCreateProgramWithBinary(cl_context context, cl_uint count, const cl_device_id *devices,
                                               const size_t *sizes, const unsigned char **binaries,
                                               cl_int *statuses, cl_int *status)
{
    /* It stays 0 unless all devices get the same binary. */
    uint64_t hash = 0;
    for (cl_uint at = 0; sizes && binaries && at < count; at++) {
        const uint64_t own = binaries[at] ? hash_of(0, binaries[at], sizes[at]) : 0;
        hash = at == 0 || own == hash ? own : 0;
    }
    const uint64_t key = hash ? key_of_binary(hash) : 0;
    /* A program that caches binaries builds from its source when the driver refuses one. */
    if (hash && !key && recording && table->refuses_binaries) {
        refused = hash;
        for (cl_uint at = 0; statuses && at < count; at++)
            statuses[at] = CL_INVALID_BINARY;
        if (status)
            *status = CL_INVALID_BINARY;
        return NULL;
    }
    cl_program handle = CALL(clCreateProgramWithBinary, context, count, devices, sizes, binaries, statuses, status);
    if (handle) {
        Program *program = add_program(handle, FROM_BINARY);
        program->binary_hash = hash;
        program->known_key = key;
    }
    return handle;
}

static void note_binaries(cl_program handle, const Build *build, unsigned char **binaries, size_t count)
{
    size_t room = count * sizeof(size_t), *sizes = allocate(room), length = 0;
    const cl_int status = CALL(clGetProgramInfo, handle, CL_PROGRAM_BINARY_SIZES, room, sizes, &length);
    const size_t devices = status == CL_SUCCESS ? length / sizeof *sizes : 0;
    /* Devices that the build left out may have binaries of an earlier one. */
    const bool is_for_all = !build->device_count || build->device_count == devices;
    for (size_t at = 0; is_for_all && at < devices; at++)
        if (binaries[at] && sizes[at])
            note_binary(hash_of(0, binaries[at], sizes[at]), build->key);
    free(sizes);
}

static cl_int on_clGetProgramInfo(cl_program handle, QUERY)
{
    const cl_int status = CALL(clGetProgramInfo, handle, what, room, answer, length);
    if (status == CL_SUCCESS && what == CL_PROGRAM_BINARIES && answer) {
        Build *build = hold_build(find_program(handle));
        if (build && (build->winners || !winners))
            note_binaries(handle, build, answer, room / sizeof(void *));
        drop_build(build);
    }
    return status;
}

static cl_int on_clRetainProgram(cl_program handle)
{
    hold_program(handle);
    return CALL(clRetainProgram, handle);
}

static cl_int on_clReleaseProgram(cl_program handle)
{
    /* First, because the driver may give the handle to another thread at once. */
    drop_program(find_program(handle));
    return CALL(clReleaseProgram, handle);
}

void hook_programs(void **hooks)
{
    HOOK(clCreateProgramWithSource);
    HOOK(clCreateProgramWithBinary);
    HOOK(clBuildProgram);
    HOOK(clCompileProgram);
    HOOK(clLinkProgram);
    HOOK(clGetProgramInfo);
    HOOK(clRetainProgram);
    HOOK(clReleaseProgram);
}
