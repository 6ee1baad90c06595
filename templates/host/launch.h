/* What a space's launches are made of: arguments, and commands that run in order. */

/* The last three arguments of a command. On an out-of-order queue, each waits for the one before. */
#define CLTUNE_EVENTS(lane) (lane)->wait_count, (lane)->wait_count ? (lane)->waits : NULL, cltune_event_of(lane)

static inline cl_event *cltune_event_of(cltune_lane *lane)
{
    return lane->given && (lane->wants_event || lane->is_unordered || lane->has_scratch) ? &lane->next : NULL;
}

/* Takes the result of a command with CLTUNE_EVENTS. */
static inline cl_int cltune_enqueued(cltune_lane *lane, cl_int error)
{
    CLTUNE_TRY(error);
    lane->wait_count = 0;
    if (cltune_event_of(lane)) {
        if (lane->last)
            clReleaseEvent(lane->last);
        lane->waits[0] = lane->last = lane->next;
        lane->wait_count = (cl_uint)lane->is_unordered;
    }
    return CL_SUCCESS;
}

/* Gives a buffer the memory of a strategy. That grows with the size, and never shrinks. */
static inline cl_int cltune_reserve(cltune_lane *lane, int buffer, int strategy)
{
    cltune_state *state = lane->state;
    const int number = state->space->strategies[strategy].create ? strategy : CLTUNE_copy;
    cltune_memory *memory = lane->used[buffer] = &lane->memory[buffer * CLTUNE_STRATEGIES + number];
    if (memory->capacity >= (size_t)lane->bytes[buffer])
        return CL_SUCCESS;
    cltune_free_memory(memory);
    memory->strategy = &state->space->strategies[number];
    memory->context = state->context;
    memory->queue = lane->queue;
    memory->copiers = &state->copiers;
    memory->needs_no_map = cltune_is_pocl_on_a_cpu(state->device);
    memory->access = (state->space->buffers[buffer] & CLTUNE_INOUT) == CLTUNE_IN ? CL_MEM_READ_ONLY : CL_MEM_READ_WRITE;
    memory->capacity = (size_t)lane->bytes[buffer];
    const cl_int error = memory->strategy->create(memory);
    if (error != CL_SUCCESS)
        cltune_free_memory(memory);
    return error;
}

/* Finds what holds a buffer in this call. A scratch buffer is made when a launch first needs it. */
static inline cl_int cltune_memory_of(cltune_lane *lane, int buffer, cltune_memory *found)
{
    const int flags = lane->state->space->buffers[buffer];
    if (lane->given && !(flags & CLTUNE_SCRATCH)) {
        memset(found, 0, sizeof *found);
        found->strategy = &lane->state->space->strategies[CLTUNE_copy];
        found->buffer = lane->given[buffer];
        return CL_SUCCESS;
    }
    if (flags & CLTUNE_SCRATCH) {
        lane->has_scratch = 1;
        CLTUNE_TRY(cltune_reserve(lane, buffer, CLTUNE_copy));
    }
    cltune_memory *memory = lane->used[buffer];
    if ((flags & CLTUNE_ZEROED) && memory->zeroed_for != lane->state->plans_made) {
        /* Apple's driver may skip a fill that has no event. */
        CLTUNE_TRY(cltune_enqueued(lane, clEnqueueFillBuffer(lane->queue, memory->buffer, "", 1, 0, memory->capacity, lane->wait_count,
                                                             lane->wait_count ? lane->waits : NULL, &lane->next)));
        if (!cltune_event_of(lane))
            clReleaseEvent(lane->next);
        memory->zeroed_for = lane->state->plans_made;
    }
    *found = *memory;
    return CL_SUCCESS;
}

static inline cl_int cltune_use_kernel(cltune_lane *lane, int number)
{
    const cltune_space *space = lane->state->space;
    const cltune_program *program = &lane->state->programs[lane->plan->source];
    cl_kernel *kernel = &program->kernels[(lane - lane->state->lanes) * space->kernel_count + number];
    cl_int error = CL_SUCCESS;
    if (!*kernel)
        *kernel = clCreateKernel(program->program, space->kernels[number], &error);
    lane->kernel = *kernel;
    return error;
}

/* The buffer -1 is a null pointer. */
static inline cl_int cltune_pass(cltune_lane *lane, cl_uint position, long long buffer)
{
    cltune_memory memory;
    if (buffer < 0)
        return clSetKernelArg(lane->kernel, position, sizeof(cl_mem), NULL);
    CLTUNE_TRY(cltune_memory_of(lane, (int)buffer, &memory));
    return memory.strategy->pass(&memory, lane->kernel, position);
}

/* OpenCL refuses zero bytes, which a variant without local memory would ask for. */
static inline cl_int cltune_pass_local(cltune_lane *lane, cl_uint position, long long bytes)
{
    return clSetKernelArg(lane->kernel, position, (size_t)cltune_max(bytes, 1), NULL);
}

#define CLTUNE_PASS_VALUE(lane, position, type, value) do { \
        const type cltune_value = (type)(value); \
        CLTUNE_TRY(clSetKernelArg((lane)->kernel, position, sizeof cltune_value, &cltune_value)); \
    } while (0)

/* A whole number that depends on a scalar is known only now, and may not fit its type. */
#define CLTUNE_PASS_WHOLE(lane, v, position, type, value) do { \
        const long long cltune_whole = (value); \
        if ((v)->overflow || (long long)(type)cltune_whole != cltune_whole) \
            return CL_INVALID_VALUE; \
        CLTUNE_PASS_VALUE(lane, position, type, cltune_whole); \
    } while (0)

/* Rounds the grid up to whole groups. With a group of zeros, the driver chooses one. */
static inline cl_int cltune_launch(cltune_lane *lane, long long rank, const long long *grid, const long long *group)
{
    size_t all[3], each[3];
    cl_ulong local_bytes = 0;
    for (int i = 0; i < rank; i++) {
        each[i] = (size_t)group[i];
        all[i] = (size_t)(group[i] ? cltune_ceil_div(grid[i], group[i]) * group[i] : grid[i]);
    }
    /* Some drivers abort if a kernel needs more local memory than there is. */
    if (lane->state->local_memory)
        clGetKernelWorkGroupInfo(lane->kernel, lane->state->device, CL_KERNEL_LOCAL_MEM_SIZE, sizeof local_bytes, &local_bytes, NULL);
    cl_int error = (long long)local_bytes > lane->state->local_memory ? CL_OUT_OF_RESOURCES : CL_SUCCESS;
    if (error == CL_SUCCESS)
        error = clEnqueueNDRangeKernel(lane->queue, lane->kernel, (cl_uint)rank, NULL, all, group[0] ? each : NULL, CLTUNE_EVENTS(lane));
    lane->was_refused = error == CL_INVALID_WORK_GROUP_SIZE || error == CL_INVALID_WORK_ITEM_SIZE || error == CL_OUT_OF_RESOURCES;
    CLTUNE_TRY(cltune_enqueued(lane, error));
    /* A driver keeps memory for each launch that waits. */
    return ++lane->launches % 4096 == 0 && !lane->given ? clFinish(lane->queue) : CL_SUCCESS;
}
