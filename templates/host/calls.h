/* The two calls: `run` from host to host, whole or in chunks, and `enqueue` on the caller's queue. */

typedef struct {
    cltune_state *state;
    void *const *arrays;
    const void *scalars;
    int lanes;
} cltune_call;

/* A chunk reads `rows` from `first` on. Its outputs hold for `kept` rows, after `skipped` of halo. */
typedef struct {
    long long first, rows, skipped, kept;
} cltune_chunk;

static inline cltune_chunk cltune_chunk_of(const cltune_plan *plan, long long total, int number)
{
    const long long start = number * plan->step, stop = cltune_min(start + plan->step, total);
    const long long first = cltune_max(start - plan->halo, 0);
    const cltune_chunk chunk = {first, cltune_min(stop + plan->halo, total) - first, start - first, stop - start};
    return chunk;
}

/* With page-locked arrays the host has nothing to copy, so one thread can enqueue all chunks. */
static inline int cltune_queues_chunks(const cltune_state *state)
{
    const int copies = state->running.memory_in == CLTUNE_copy && state->running.memory_out == CLTUNE_copy;
    return state->is_discrete && (state->running_parts & CLTUNE_CUT) && copies;
}

/* Three queues keep upload, kernel and download busy. More only speed up the staging copies. */
static inline int cltune_lane_count(const cltune_state *state)
{
    const long long copiers = cltune_queues_chunks(state) ? 0 : cltune_min(state->drivers.cores, CLTUNE_MOST_LANES);
    const long long useful = cltune_max(CLTUNE_LEAST_LANES, copiers);
    return (int)cltune_min(state->running.chunks, useful);
}

/* Sets the lane to the size of a chunk, or to the whole size. */
static inline cltune_chunk cltune_size_lane(cltune_lane *lane, const cltune_plan *plan, int number)
{
    const cltune_state *state = lane->state;
    cltune_chunk chunk = {0, 1, 0, 1};
    memcpy(lane->size, state->size, sizeof lane->size);
    if (plan->chunks > 1) {
        chunk = cltune_chunk_of(plan, state->size[state->space->split_axis], number);
        lane->size[state->space->split_axis] = chunk.rows;
    }
    cltune_values values = cltune_values_of(state, lane->size, plan->parameters);
    state->space->measure(&values, lane->bytes);
    lane->plan = plan;
    return chunk;
}

static inline cl_int cltune_launch_all(cltune_lane *lane, const void *scalars)
{
    cltune_values values = cltune_values_of(lane->state, lane->size, lane->plan->parameters);
    return lane->state->space->launch(lane, &values, scalars);
}

/* Each chunk has its own value of such an output, and the values are combined at the end. */
static inline int cltune_is_combined(const cltune_state *state, int buffer)
{
    return state->running.chunks > 1 && (state->space->buffers[buffer] & (CLTUNE_OUT | CLTUNE_CUT)) == CLTUNE_OUT;
}

/* Where the chunks' values of a buffer start. Past the last buffer, it is the bytes of all. */
static inline size_t cltune_parts_offset(const cltune_state *state, int buffer)
{
    long long offset = 0;
    for (int i = 0; i < buffer; i++)
        if (cltune_is_combined(state, i))
            offset += cltune_ceil_div(state->bytes[i] * state->running.chunks, 128) * 128;
    return (size_t)offset;
}

static inline cl_int cltune_reserve_arrays(cltune_lane *lane)
{
    const cltune_space *space = lane->state->space;
    for (int i = 0; i < space->buffer_count; i++)
        if (space->buffers[i] & CLTUNE_INOUT)
            CLTUNE_TRY(cltune_reserve(lane, i, space->buffers[i] & CLTUNE_IN ? lane->plan->memory_in : lane->plan->memory_out));
    return CL_SUCCESS;
}

/* Sets the running plan and allocates its memory. `direct` tells which parts come from the direct plan. */
static inline cl_int cltune_allocate_for_run(cltune_state *state, int direct)
{
    cltune_plan *plan = &state->running;
    cl_int error = CL_SUCCESS;
    *plan = direct & CLTUNE_CUT ? state->direct : state->plans[CLTUNE_RUN];
    plan->memory_in = direct & CLTUNE_IN ? state->direct.memory_in : state->plans[CLTUNE_RUN].memory_in;
    plan->memory_out = direct & CLTUNE_OUT ? state->direct.memory_out : state->plans[CLTUNE_RUN].memory_out;
    state->running_parts = direct;
    state->is_prepared[CLTUNE_RUN] = 0;
    for (int number = 0; number < plan->chunks; number++) {
        cltune_lane *lane = &state->lanes[number % cltune_lane_count(state)];
        if (!lane->queue)
            lane->queue = clCreateCommandQueue(state->context, state->device, 0, &error);
        CLTUNE_TRY(error);
        cltune_size_lane(lane, plan, number);
        CLTUNE_TRY(cltune_reserve_arrays(lane));
    }
    free(state->parts);
    state->parts = (char *)malloc(cltune_parts_offset(state, state->space->buffer_count) + 1);
    state->is_prepared[CLTUNE_RUN] = state->parts != NULL;
    return state->parts ? CL_SUCCESS : CL_OUT_OF_HOST_MEMORY;
}

/* Picks a config, builds it and allocates its memory, unless that has been done for this size. */
static inline cl_int cltune_prepare(cltune_state *state, int call, int was_refused)
{
    if (state->is_prepared[call] && !was_refused)
        return CL_SUCCESS;
    state->is_prepared[call] = 0;
    CLTUNE_TRY(state->choose ? state->choose(state, call, was_refused) : cltune_build(state, state->plans[call].source));
    if (call == CLTUNE_RUN)
        CLTUNE_TRY(cltune_allocate_for_run(state, 0));
    else
        cltune_size_lane(&state->lanes[CLTUNE_MOST_LANES], &state->plans[call], 0);
    state->plans_made++;
    state->is_prepared[call] = 1;
    return CL_SUCCESS;
}

/* Whether the driver refused a launch, and another config can start over with the same inputs. */
static inline int cltune_may_retry(const cltune_state *state, const cltune_lane *lanes, int count)
{
    int was_refused = 0, has_launched = 0, is_in_place = 0;
    for (int i = 0; i < count; i++) {
        was_refused |= lanes[i].was_refused;
        has_launched |= lanes[i].launches > 0;
    }
    for (int i = 0; i < state->space->buffer_count; i++)
        is_in_place |= (state->space->buffers[i] & CLTUNE_INOUT) == CLTUNE_INOUT;
    return state->choose && was_refused && !(has_launched && is_in_place);
}

static inline int cltune_overlap(uintptr_t a, long long a_bytes, uintptr_t b, long long b_bytes)
{
    return a < b + (uintptr_t)b_bytes && b < a + (uintptr_t)a_bytes;
}

/* The part of the caller's array from the row `first` on, or the chunk's own value of an output. */
static inline char *cltune_place(const cltune_call *call, int buffer, int number, long long first, long long row_bytes)
{
    const cltune_state *state = call->state;
    if (cltune_is_combined(state, buffer))
        return state->parts + cltune_parts_offset(state, buffer) + number * state->bytes[buffer];
    return (char *)call->arrays[buffer] + first * row_bytes;
}

/* Two buffers that wrap the same host memory are undefined. */
static inline int cltune_may_wrap(const cltune_call *call, int buffer, const char *place)
{
    const cltune_state *state = call->state;
    const cltune_plan *plan = &state->running;
    if (plan->chunks > 1 && (plan->halo || !(state->space->buffers[buffer] & CLTUNE_CUT)))
        return 0;
    for (int i = 0; i < buffer; i++)
        if (call->arrays[i] && cltune_overlap((uintptr_t)call->arrays[i], state->bytes[i], (uintptr_t)call->arrays[buffer], state->bytes[buffer]))
            return 0;
    return (uintptr_t)place % (uintptr_t)state->space->sources[plan->source].alignment == 0;
}

static inline cl_int cltune_run_chunk(const cltune_call *call, cltune_lane *lane, int number)
{
    const cltune_space *space = call->state->space;
    const cltune_chunk chunk = cltune_size_lane(lane, &call->state->running, number);
    const int is_queued = cltune_queues_chunks(call->state);
    for (int i = 0; i < space->buffer_count; i++) {
        /* A lane needs an input that is not cut only once. */
        if ((space->buffers[i] & CLTUNE_INOUT) && !(is_queued && number >= call->lanes && space->buffers[i] == CLTUNE_IN)) {
            lane->used[i]->fetches_later = is_queued;
            const long long row_bytes = space->buffers[i] & CLTUNE_CUT ? lane->bytes[i] / chunk.rows : 0;
            char *place = cltune_place(call, i, number, chunk.first, row_bytes);
            const int may_wrap = cltune_may_wrap(call, i, place);
            size_t bytes = (size_t)lane->bytes[i];
            if (may_wrap && lane->used[i]->strategy == &space->strategies[CLTUNE_use_host])
                bytes = cltune_with_padding(call->state->blocks, place, bytes);
            CLTUNE_TRY(lane->used[i]->strategy->send(lane->used[i], place, bytes, space->buffers[i] & CLTUNE_IN, may_wrap));
        }
    }
    CLTUNE_TRY(cltune_launch_all(lane, call->scalars));
    for (int i = 0; i < space->buffer_count; i++) {
        if (space->buffers[i] & CLTUNE_OUT) {
            const long long row_bytes = space->buffers[i] & CLTUNE_CUT ? lane->bytes[i] / chunk.rows : 0;
            char *place = cltune_place(call, i, number, chunk.first + chunk.skipped, row_bytes);
            CLTUNE_TRY(lane->used[i]->strategy->fetch(lane->used[i], place, (size_t)(chunk.skipped * row_bytes),
                                                      (size_t)(row_bytes ? chunk.kept * row_bytes : lane->bytes[i])));
        }
    }
    return CL_SUCCESS;
}

/* Runs one lane's chunks. It leaves the lane idle, also after an error. */
static inline void cltune_drive(void *argument, int first)
{
    const cltune_call *call = (const cltune_call *)argument;
    cltune_lane *lane = &call->state->lanes[first];
    lane->error = CL_SUCCESS;
    lane->launches = lane->was_refused = 0;
    for (int number = first; number < call->state->running.chunks && lane->error == CL_SUCCESS; number += call->lanes) {
        const cl_int error = cltune_run_chunk(call, lane, number), finished = clFinish(lane->queue);
        lane->error = error == CL_SUCCESS ? finished : error;
        for (int i = 0; i < call->state->space->buffer_count; i++) {
            if (lane->used[i] && lane->used[i]->wrapped) {
                clReleaseMemObject(lane->used[i]->wrapped);
                lane->used[i]->wrapped = NULL;
            }
        }
    }
}

/* Takes the place of a thread for each lane. */
static inline void cltune_queue_all(const cltune_call *call)
{
    cltune_lane *lanes = call->state->lanes;
    cl_int error = CL_SUCCESS;
    for (int i = 0; i < call->lanes; i++)
        lanes[i].error = lanes[i].launches = lanes[i].was_refused = 0;
    for (int number = 0; number < call->state->running.chunks && error == CL_SUCCESS; number++) {
        cltune_lane *lane = &lanes[number % call->lanes];
        error = cltune_run_chunk(call, lane, number);
        lane->error = error = error == CL_SUCCESS ? clFlush(lane->queue) : error;
    }
    for (int i = 0; i < call->lanes; i++) {
        /* Rusticl 22 waits only for commands that have not been flushed. */
        clEnqueueMarkerWithWaitList(lanes[i].queue, 0, NULL, NULL);
        const cl_int finished = clFinish(lanes[i].queue);
        lanes[i].error = lanes[i].error == CL_SUCCESS ? finished : lanes[i].error;
    }
}

/* Whether over `tenths` of the bytes of some arrays are direct. `wanted` and `unwanted` are their flags. */
static inline int cltune_is_direct(const cltune_call *call, int tenths, int wanted, int unwanted)
{
    const cltune_state *state = call->state;
    double all = 0, direct = 0;
    for (int i = 0; i < state->space->buffer_count; i++) {
        if ((state->space->buffers[i] & wanted) && !(state->space->buffers[i] & unwanted)) {
            const cltune_block *block = cltune_block_of(state->blocks, call->arrays[i]);
            all += (double)state->bytes[i];
            direct += block && (block->locked || !state->is_discrete) ? (double)state->bytes[i] : 0;
        }
    }
    return 10 * direct > tenths * all;
}

/* The parts of the direct plan that suit a call: the strategy of each side, and CLTUNE_CUT for the chunks. */
static inline int cltune_direct_parts(const cltune_call *call)
{
    const int inputs = cltune_is_direct(call, 5, CLTUNE_IN, 0);
    return inputs * CLTUNE_IN | cltune_is_direct(call, 5, CLTUNE_OUT, CLTUNE_IN) * CLTUNE_OUT
           | (inputs && cltune_is_direct(call, 9, CLTUNE_INOUT, 0)) * CLTUNE_CUT;
}

/* `arrays` has an item for each buffer, which is NULL for a scratch buffer. */
static inline cl_int cltune_run(cltune_state *state, void *const *arrays, const void *scalars)
{
    if (!state)
        return CL_INVALID_VALUE;
    const cltune_space *space = state->space;
    for (int i = 0; i < space->buffer_count; i++) {
        if (!arrays[i] && (space->buffers[i] & CLTUNE_INOUT))
            return CL_INVALID_VALUE;
        for (int j = 0; j < i && arrays[i]; j++)
            if (arrays[j] && ((space->buffers[i] | space->buffers[j]) & CLTUNE_OUT)
                && cltune_overlap((uintptr_t)arrays[i], state->bytes[i], (uintptr_t)arrays[j], state->bytes[j]))
                return CL_MEM_COPY_OVERLAP;
    }
    cltune_call call = {state, arrays, scalars, 0};
    const int direct = state->blocks ? cltune_direct_parts(&call) : 0;
    do {
        CLTUNE_TRY(cltune_prepare(state, CLTUNE_RUN, call.lanes > 0));
        if (direct != state->running_parts)
            CLTUNE_TRY(cltune_allocate_for_run(state, direct));
        call.lanes = cltune_lane_count(state);
        if (cltune_queues_chunks(state))
            cltune_queue_all(&call);
        else
            cltune_share(&state->drivers, call.lanes, call.lanes, cltune_drive, &call);
    } while (cltune_may_retry(state, state->lanes, call.lanes));
    for (int i = 0; i < call.lanes; i++)
        CLTUNE_TRY(state->lanes[i].error);
    for (int i = 0; i < space->buffer_count; i++)
        if (cltune_is_combined(state, i))
            space->combine(i, arrays[i], state->parts + cltune_parts_offset(state, i), (size_t)state->bytes[i],
                           state->running.chunks);
    return CL_SUCCESS;
}

/* Where a buffer's bytes are: in which parent, and from where on. */
static inline cl_mem cltune_parent_of(cl_mem buffer, size_t *offset)
{
    cl_mem parent = NULL;
    *offset = 0;
    clGetMemObjectInfo(buffer, CL_MEM_ASSOCIATED_MEMOBJECT, sizeof parent, &parent, NULL);
    if (parent)
        clGetMemObjectInfo(buffer, CL_MEM_OFFSET, sizeof *offset, offset, NULL);
    return parent ? parent : buffer;
}

static inline cl_int cltune_check_buffers(const cltune_state *state, const cl_mem *buffers)
{
    const int *flags = state->space->buffers;
    for (int i = 0; i < state->space->buffer_count; i++) {
        size_t bytes, start, other;
        if (flags[i] & CLTUNE_SCRATCH)
            continue;
        CLTUNE_TRY(buffers[i] ? clGetMemObjectInfo(buffers[i], CL_MEM_SIZE, sizeof bytes, &bytes, NULL) : CL_INVALID_MEM_OBJECT);
        if (bytes < (size_t)state->bytes[i])
            return CL_INVALID_BUFFER_SIZE;
        for (int j = 0; j < i; j++)
            if (buffers[j] && ((flags[i] | flags[j]) & CLTUNE_OUT)
                && cltune_parent_of(buffers[i], &start) == cltune_parent_of(buffers[j], &other)
                && cltune_overlap(start, state->bytes[i], other, state->bytes[j]))
                return CL_MEM_COPY_OVERLAP;
    }
    return CL_SUCCESS;
}

/* Makes the next command wait for the caller's events, and for the last use of the scratch buffers. */
static inline cl_int cltune_use_queue(cltune_lane *lane, cl_command_queue queue, cl_uint count, const cl_event *waits)
{
    const int is_other = queue != lane->queue;
    if (count >= lane->wait_room) {
        cl_event *room = (cl_event *)realloc(lane->waits, ((size_t)count + 1) * sizeof(cl_event));
        if (!room)
            return CL_OUT_OF_HOST_MEMORY;
        lane->waits = room;
        lane->wait_room = count + 1;
    }
    if (is_other) {
        cl_command_queue_properties properties;
        CLTUNE_TRY(clGetCommandQueueInfo(queue, CL_QUEUE_PROPERTIES, sizeof properties, &properties, NULL));
        CLTUNE_TRY(clRetainCommandQueue(queue));
        /* This flushes it, which lets another queue wait for its event. */
        if (lane->queue)
            clReleaseCommandQueue(lane->queue);
        lane->queue = queue;
        lane->is_unordered = (properties & CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE) != 0;
    }
    for (lane->wait_count = 0; lane->wait_count < count; lane->wait_count++)
        lane->waits[lane->wait_count] = waits[lane->wait_count];
    if (lane->has_scratch && lane->last && (is_other || lane->is_unordered))
        lane->waits[lane->wait_count++] = lane->last;
    return CL_SUCCESS;
}

static inline cl_int cltune_enqueue(cltune_state *state, cl_command_queue queue, const cl_mem *buffers, const void *scalars,
                                    cl_uint wait_count, const cl_event *waits, cl_event *event)
{
    if (!state)
        return CL_INVALID_VALUE;
    if (!queue)
        return CL_INVALID_COMMAND_QUEUE;
    if ((wait_count == 0) != (waits == NULL))
        return CL_INVALID_EVENT_WAIT_LIST;
    CLTUNE_TRY(cltune_check_buffers(state, buffers));
    cltune_lane *lane = &state->lanes[CLTUNE_MOST_LANES];
    cl_int error = CL_SUCCESS;
    CLTUNE_TRY(cltune_use_queue(lane, queue, wait_count, waits));
    lane->given = buffers;
    lane->wants_event = event != NULL;
    do {
        CLTUNE_TRY(cltune_prepare(state, CLTUNE_ENQUEUE, error != CL_SUCCESS));
        lane->launches = lane->was_refused = 0;
        error = cltune_launch_all(lane, scalars);
    } while (cltune_may_retry(state, lane, 1));
    CLTUNE_TRY(error);
    /* A launch may repeat zero times. */
    if (!lane->launches)
        CLTUNE_TRY(cltune_enqueued(lane, clEnqueueMarkerWithWaitList(queue, CLTUNE_EVENTS(lane))));
    if (event) {
        CLTUNE_TRY(clRetainEvent(lane->last));
        *event = lane->last;
    }
    return CL_SUCCESS;
}
