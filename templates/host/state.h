/* A space as tables and functions, the state of one user of it, and the programs that it has built. */

enum { CLTUNE_IN = 1, CLTUNE_OUT = 2, CLTUNE_INOUT = 3, CLTUNE_SCRATCH = 4, CLTUNE_ZEROED = 8, CLTUNE_CUT = 16 };
/* The two kinds of call. Each has its own config. */
enum { CLTUNE_RUN, CLTUNE_ENQUEUE };

/* One config at one size. With chunks, each writes `step` rows, and reads `halo` more on both sides. */
typedef struct {
    int config, source, memory_in, memory_out, chunks, chunks_asked;
    long long step, halo;
    const long long *parameters;
    const char *match, *tuned_on;
} cltune_plan;

/* An OpenCL program: its list of lines, the alignment that its buffers need, and the number of its options. */
typedef struct {
    int item, alignment, options;
} cltune_source;

/* The numbers of a buffer: NumPy's letter for their kind, and how far two right configs may differ. */
typedef struct {
    char kind;
    int bytes;
    double rtol, atol;
    int order; /* 1 if test data must rise, and -1 if it must fall */
} cltune_number_type;

typedef struct {
    const cltune_number_type *types; /* NULL if cltune cannot make test data, or cannot judge the outputs */
    const long long *shortest;       /* for each dimension: a length for the test, 0 for its own, or -1 if any will do */
    size_t scalar_bytes;
    void (*set_defaults)(void *scalars);
} cltune_comparison;

struct cltune_state;
struct cltune_lane;

typedef struct {
    int dimension_count, buffer_count, kernel_count, image_count, sampler_count, source_count;
    int split_axis; /* the dimension that chunks cut, or -1 */
    const int *buffers;
    const char *const *kernels;
    const char *const *options;
    const char *const *lines;
    const int *lists; /* Each has its length, and items: a line's number, or minus a list's position. */
    const cltune_source *sources;
    const cltune_strategy *strategies;
    void (*measure)(cltune_values *, long long *bytes);
    cl_int (*launch)(struct cltune_lane *, cltune_values *, const void *scalars);
    void (*combine)(int buffer, void *out, const void *parts, size_t bytes, int count);
    const cltune_comparison *comparison;
} cltune_space;

typedef struct {
    cl_program program;
    cl_int error;
    char *text;
    cl_kernel *kernels; /* for each lane, because a kernel holds its arguments */
} cltune_program;

typedef struct {
    cl_mem image;
    long long region[3];
    int stores_into; /* one more than the buffer that gets its pixels after the launch */
} cltune_image;

/* A queue with its own memory. `run` drives one or several, and `enqueue` has the last. */
typedef struct cltune_lane {
    struct cltune_state *state;
    const cltune_plan *plan;
    cl_command_queue queue;
    cl_kernel kernel;
    long long size[CLTUNE_MOST_DIMENSIONS], *bytes;
    cltune_memory *memory; /* for each buffer and strategy */
    cltune_memory **used;
    cltune_image *images;
    cl_sampler *samplers;
    int launches, was_refused;
    cl_int error;
    /* For `enqueue`: the caller's buffers, what the next command waits for, and the last one's event. */
    const cl_mem *given;
    cl_event *waits, last, next;
    cl_uint wait_count, wait_room;
    int is_unordered, wants_event, has_scratch;
} cltune_lane;

typedef struct cltune_state {
    const cltune_space *space;
    cl_context context;
    cl_device_id device;
    long long size[CLTUNE_MOST_DIMENSIONS], *bytes;
    cltune_plan plans[2];
    int is_prepared[2];
    /* The plan of `run` for direct arrays. The running one has `running_parts` from that. */
    cltune_plan direct, running;
    int running_parts, is_discrete;
    cltune_block *blocks;
    long long plans_made, local_memory;
    cltune_program *programs;
    cltune_lane lanes[CLTUNE_MOST_LANES + 1];
    cltune_pool drivers, copiers;
    char *log, *parts;
    /* Picks a config and builds it. After a refusal it picks another. NULL in a test of one config. */
    cl_int (*choose)(struct cltune_state *, int call, int was_refused);
    void *chooser;
    const struct cltune_device *facts;
    int dtype;
} cltune_state;

static inline cltune_values cltune_values_of(const cltune_state *state, const long long *size, const long long *config)
{
    const cltune_values values = {size, config, state->facts, state->dtype, 0};
    return values;
}

/* Takes `count` zeroed items, or notes that it could not. */
static inline void *cltune_zeroed(int count, size_t bytes, cl_int *error)
{
    void *items = calloc((size_t)count + 1, bytes);
    *error = items ? *error : CL_OUT_OF_HOST_MEMORY;
    return items;
}

static inline void cltune_free_memory(cltune_memory *memory)
{
    if (memory->strategy)
        memory->strategy->destroy(memory);
    memset(memory, 0, sizeof *memory);
}

static inline cl_int cltune_close_lane(const cltune_space *space, cltune_lane *lane, int owns_queue)
{
    const cl_int error = lane->queue && owns_queue ? clFinish(lane->queue) : CL_SUCCESS;
    for (int i = 0; lane->memory && i < space->buffer_count * CLTUNE_STRATEGIES; i++)
        cltune_free_memory(&lane->memory[i]);
    for (int i = 0; lane->images && i < space->image_count; i++)
        if (lane->images[i].image)
            clReleaseMemObject(lane->images[i].image);
    for (int i = 0; lane->samplers && i < space->sampler_count; i++)
        if (lane->samplers[i])
            clReleaseSampler(lane->samplers[i]);
    if (lane->last)
        clReleaseEvent(lane->last);
    if (lane->queue)
        clReleaseCommandQueue(lane->queue);
    free(lane->bytes);
    free(lane->memory);
    free(lane->used);
    free(lane->images);
    free(lane->samplers);
    free(lane->waits);
    return error;
}

static inline cl_int cltune_release(cltune_state **owner)
{
    cltune_state *state = *owner;
    cl_int error = CL_SUCCESS;
    if (!state)
        return CL_SUCCESS;
    const cltune_space *space = state->space;
    cltune_close_pool(&state->drivers);
    cltune_close_pool(&state->copiers);
    for (int i = 0; i <= CLTUNE_MOST_LANES; i++) {
        const cl_int closed = cltune_close_lane(space, &state->lanes[i], i < CLTUNE_MOST_LANES);
        error = error == CL_SUCCESS ? closed : error;
    }
    for (int i = 0; state->programs && i < space->source_count; i++) {
        const cltune_program *program = &state->programs[i];
        for (int j = 0; program->kernels && j < space->kernel_count * (CLTUNE_MOST_LANES + 1); j++)
            if (program->kernels[j])
                clReleaseKernel(program->kernels[j]);
        if (program->program)
            clReleaseProgram(program->program);
        free(program->kernels);
        free(program->text);
    }
    while (state->blocks)
        cltune_free(&state->blocks, state->blocks->start);
    if (state->context)
        clReleaseContext(state->context);
    free(state->programs);
    free(state->bytes);
    free(state->log);
    free(state->parts);
    free(state->chooser);
    free(state);
    *owner = NULL;
    return error;
}

/* After an error, the caller must release the state. */
static inline cl_int cltune_create(cltune_state **owner, const cltune_space *space, cl_context context, cl_device_id device)
{
    cl_int error = CL_SUCCESS;
    cltune_state *state = *owner = (cltune_state *)calloc(1, sizeof *state);
    if (!state)
        return CL_OUT_OF_HOST_MEMORY;
    state->space = space;
    state->device = device;
    cltune_open_pool(&state->drivers);
    cltune_open_pool(&state->copiers);
    state->bytes = (long long *)cltune_zeroed(space->buffer_count, sizeof(long long), &error);
    state->programs = (cltune_program *)cltune_zeroed(space->source_count, sizeof(cltune_program), &error);
    for (cltune_lane *lane = state->lanes; lane <= state->lanes + CLTUNE_MOST_LANES; lane++) {
        lane->state = state;
        lane->bytes = (long long *)cltune_zeroed(space->buffer_count, sizeof(long long), &error);
        lane->memory = (cltune_memory *)cltune_zeroed(space->buffer_count * CLTUNE_STRATEGIES, sizeof(cltune_memory), &error);
        lane->used = (cltune_memory **)cltune_zeroed(space->buffer_count, sizeof(cltune_memory *), &error);
        lane->images = (cltune_image *)cltune_zeroed(space->image_count, sizeof(cltune_image), &error);
        lane->samplers = (cl_sampler *)cltune_zeroed(space->sampler_count, sizeof(cl_sampler), &error);
    }
    CLTUNE_TRY(error);
    if (!device)
        return CL_INVALID_DEVICE;
    if (context)
        CLTUNE_TRY(clRetainContext(context));
    state->context = context ? context : clCreateContext(NULL, 1, &device, NULL, NULL, &error);
    return error;
}

/* Adds `length` characters to the log, and returns where they go. NULL if there is no room. */
static inline char *cltune_extend_log(cltune_state *state, size_t length)
{
    const size_t before = state->log ? strlen(state->log) : 0;
    char *log = (char *)realloc(state->log, before + length + 1);
    if (!log)
        return NULL;
    state->log = log;
    return (char *)memset(log + before, 0, length + 1);
}

/* Writes out a line, or a list of items. With NULL, it only counts the characters. */
static inline size_t cltune_join_lines(const cltune_space *space, int item, char *text)
{
    size_t length = item < 0 ? 0 : strlen(space->lines[item]);
    if (item >= 0 && text)
        memcpy(text, space->lines[item], length);
    for (int i = 1; item < 0 && i <= space->lists[-item]; i++)
        length += cltune_join_lines(space, space->lists[i - item], text ? text + length : NULL);
    return length;
}

/* Builds a source once. A compiler's error is kept too, and its messages go into the log. */
static inline cl_int cltune_build(cltune_state *state, int number)
{
    const cltune_space *space = state->space;
    cltune_program *program = &state->programs[number];
    cl_int error = CL_SUCCESS;
    size_t length = 0;
    if (program->program)
        return program->error;
    if (!program->text)
        program->text = (char *)cltune_zeroed(1, cltune_join_lines(space, space->sources[number].item, NULL) + 1, &error);
    if (!program->kernels)
        program->kernels = (cl_kernel *)cltune_zeroed(space->kernel_count * (CLTUNE_MOST_LANES + 1), sizeof(cl_kernel), &error);
    CLTUNE_TRY(error);
    cltune_join_lines(space, space->sources[number].item, program->text);
    const char *text = program->text, *options = space->options[space->sources[number].options];
    program->program = clCreateProgramWithSource(state->context, 1, &text, NULL, &error);
    CLTUNE_TRY(error);
    program->error = clBuildProgram(program->program, 1, &state->device, options, NULL, NULL);
    /* Apple's driver compiles for the GPU only now. A program need not have all of the space's kernels. */
    for (int i = 0; i < space->kernel_count && program->error == CL_SUCCESS; i++) {
        program->kernels[i] = clCreateKernel(program->program, space->kernels[i], &error);
        if (error == CL_INVALID_KERNEL || error == CL_INVALID_PROGRAM_EXECUTABLE)
            program->error = CL_BUILD_PROGRAM_FAILURE;
    }
    if (program->error != CL_SUCCESS) {
        clGetProgramBuildInfo(program->program, state->device, CL_PROGRAM_BUILD_LOG, 0, NULL, &length);
        char *log = cltune_extend_log(state, length);
        if (log)
            clGetProgramBuildInfo(program->program, state->device, CL_PROGRAM_BUILD_LOG, length, log, NULL);
    }
    return program->error;
}
