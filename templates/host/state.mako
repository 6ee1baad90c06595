## Creates and releases the state.
<% sizes = "".join(f", long long {name}_size" for name in dims) %>\

/* Safe after a failed create, and more than once. */
static inline cl_int ${p}_release(${p}_state *state)
{
    cl_int error = CL_SUCCESS;
    if (!state)
        return CL_INVALID_VALUE;
    for (${p}_lane *lane = state->lanes; lane < state->lanes + ${lanes} && lane->queue; lane++) {
        for (${p}_buffer *buffer = lane->buffers; buffer < lane->buffers + ${len(capacities)}; buffer++) {
            if (buffer->locked && buffer->host)
                clEnqueueUnmapMemObject(lane->queue, buffer->locked, buffer->host, 0, NULL, NULL);
            const cl_int finished = clFinish(lane->queue);
            error = error == CL_SUCCESS ? finished : error;
            if (buffer->locked)
                clReleaseMemObject(buffer->locked);
            if (buffer->memory)
                clReleaseMemObject(buffer->memory);
% if has_svm:
            if (buffer->shared)
                clSVMFree(state->context, buffer->shared);
% endif
            free(buffer->allocation);
        }
% if images:
        for (int i = 0; i < ${len(images)}; i++)
            if (lane->images[i])
                clReleaseMemObject(lane->images[i]);
% endif
        for (int i = 0; i < ${len(kernels)}; i++)
            if (lane->kernels[i])
                clReleaseKernel(lane->kernels[i]);
        clReleaseCommandQueue(lane->queue);
    }
% for b in merged:
    free(state->${b.name}_parts);
% endfor
% if samplers:
    for (int i = 0; i < ${len(samplers)}; i++)
        if (state->samplers[i])
            clReleaseSampler(state->samplers[i]);
% endif
    if (state->program)
        clReleaseProgram(state->program);
    if (state->context)
        clReleaseContext(state->context);
    memset(state, 0, sizeof *state);
    return error;
}

/* Deprecated calls, whose successors OpenCL 1.2 platforms lack. */
#if defined(__GNUC__) || defined(__clang__)
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
#elif defined(_MSC_VER)
#pragma warning(push)
#pragma warning(disable : 4996)
#endif
static inline cl_int ${p}_create_queue(cl_context context, cl_device_id device, cl_command_queue *queue)
{
    cl_int error;
    *queue = clCreateCommandQueue(context, device, 0, &error);
    return error;
}
% if samplers:

static inline cl_int ${p}_create_samplers(${p}_state *state)
{
    cl_int error;
  % for number, modes in enumerate(samplers):
    state->samplers[${number}] = clCreateSampler(state->context, CL_${str(modes.normalized).upper()}, CL_ADDRESS_${modes.addressing}, CL_FILTER_${modes.filter}, &error);
    ${TRY}(error);
  % endfor
    return CL_SUCCESS;
}
% endif
#if defined(__GNUC__) || defined(__clang__)
#pragma GCC diagnostic pop
#elif defined(_MSC_VER)
#pragma warning(pop)
#endif

static inline cl_int ${p}_allocate(${p}_state *state, cl_context context, cl_device_id device)
{
    cl_int error = context ? clRetainContext(context) : CL_SUCCESS;
    ${TRY}(error);
    state->context = context ? context : clCreateContext(NULL, 1, &device, NULL, NULL, &error);
    ${TRY}(error);
    ${TRY}(${p}_build(state, device));
% if samplers:
    ${TRY}(${p}_create_samplers(state));
% endif
% for b in merged:
    state->${b.name}_parts = (${c.number_type(b.dtype)} *)malloc(${b.nbytes * len(overlap.chunks)});
    if (!state->${b.name}_parts)
        return CL_OUT_OF_HOST_MEMORY;
% endfor
    for (${p}_lane *lane = state->lanes; lane < state->lanes + ${lanes}; lane++) {
        ${TRY}(${p}_create_queue(state->context, device, &lane->queue));
% for number, name in enumerate(kernels):
        lane->kernels[${number}] = clCreateKernel(state->program, ${c.string(name)}, &error);
        ${TRY}(error);
% endfor
% if images:
        for (int i = 0; i < ${len(images)}; i++)
            ${TRY}(${p}_create_image(state->context, i, &lane->images[i]));
% endif
% for number, b in enumerate(capacities):
        ${TRY}(${p}_create_${plan.memory(b)}(state->context, lane->queue, &lane->buffers[${number}], ${"CL_MEM_READ_ONLY" if b.role == "in" else "CL_MEM_READ_WRITE"}, ${b.nbytes}));
  % if b.zeroed:
        ${TRY}(clEnqueueFillBuffer(lane->queue, lane->buffers[${number}].memory, "", 1, 0, ${b.nbytes}, 0, NULL, NULL));
  % endif
% endfor
    }
    return CL_SUCCESS;
}

/* If `context` is NULL, the state makes its own. Any other size gives CL_INVALID_VALUE. */
static inline cl_int ${p}_create(${p}_state *state, cl_context context, cl_device_id device${sizes})
{
    if (!state)
        return CL_INVALID_VALUE;
    memset(state, 0, sizeof *state);
% if dims:
    if (${" || ".join(f"{name}_size != {P}_SIZE_{name}" for name in dims)})
        return CL_INVALID_VALUE;
% endif
    const cl_int error = ${p}_allocate(state, context, device);
    if (error != CL_SUCCESS)
        ${p}_release(state);
    return error;
}
