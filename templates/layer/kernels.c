/* Follows each kernel's arguments, and sees each launch. Start reading the layer at `enqueue`. */

#include "layer.h"

static Map kernels;
/* True once the program has a way to set an argument that the layer does not see. */
static atomic_bool is_blind;

_Thread_local bool is_in_a_callback;

static Kernel *find_kernel(cl_kernel handle)
{
    return locked_get(&kernels, handle);
}

static void free_kernel(Kernel *kernel)
{
    for (cl_uint at = 0; at < kernel->count; at++)
        free(kernel->arguments[at].bytes);
    drop_build(kernel->build);
    drop_program(kernel->program);
    free(kernel->name);
    free(kernel);
}

static Kernel *add_kernel(cl_kernel handle, cl_program program)
{
    cl_uint count = 0;
    size_t length = 0;
    if (!ASK(clGetKernelInfo, handle, CL_KERNEL_NUM_ARGS, count))
        count = 0;
    Kernel *kernel = allocate(sizeof *kernel + count * sizeof(Argument));
    *kernel = (Kernel){.handle = handle, .references = 1, .program_handle = program, .count = count};
    CALL(clGetKernelInfo, handle, CL_KERNEL_FUNCTION_NAME, 0, NULL, &length);
    kernel->name = allocate(length + 1);
    CALL(clGetKernelInfo, handle, CL_KERNEL_FUNCTION_NAME, length, kernel->name, NULL);
    /* Even a kernel with no winner holds its program, which the owner can reach through it. */
    kernel->program = hold_program(program);
    kernel->build = hold_build(kernel->program);
    kernel->is_followed = recording || has_winner(kernel->build, kernel->name);
    if (is_verbose && kernel->build && !kernel->build->winners && !atomic_exchange(&kernel->build->was_shown, true))
        fprintf(stderr, "cltune: %s has no winner for this source and these build options. Search again.\n",
                kernel->name);
    locked_set(&kernels, handle, kernel);
    return kernel;
}

static void set_argument(Argument *argument, size_t size, const void *value)
{
    argument->kind = value ? BYTES : NO_BYTES;
    argument->size = size;
    if (value && size > argument->room) {
        free(argument->bytes);
        argument->bytes = allocate(argument->room = size);
    }
    if (value && size)
        memcpy(argument->bytes, value, size);
}

void *object_in(const Argument *argument)
{
    void *object = NULL;
    if (argument->kind == BYTES && argument->size == sizeof object)
        memcpy(&object, argument->bytes, sizeof object);
    return object;
}

static cl_kernel on_clCreateKernel(cl_program program, const char *name, cl_int *status)
{
    cl_kernel handle = CALL(clCreateKernel, program, name, status);
    if (handle)
        add_kernel(handle, program);
    return handle;
}

static cl_int on_clCreateKernelsInProgram(cl_program program, cl_uint room, cl_kernel *handles, cl_uint *count)
{
    cl_uint own = 0;
    count = count ?: &own;
    const cl_int status = CALL(clCreateKernelsInProgram, program, room, handles, count);
    for (cl_uint at = 0; status == CL_SUCCESS && handles && at < *count; at++)
        add_kernel(handles[at], program);
    return status;
}

static cl_kernel on_clCloneKernel(cl_kernel handle, cl_int *status)
{
    cl_kernel clone = CALL(clCloneKernel, handle, status);
    const Kernel *original = clone ? find_kernel(handle) : NULL;
    if (!original)
        return clone;
    Kernel *kernel = add_kernel(clone, original->program_handle);
    kernel->has_hidden_memory = original->has_hidden_memory;
    for (cl_uint at = 0; at < kernel->count && at < original->count; at++) {
        const Argument *argument = &original->arguments[at];
        set_argument(&kernel->arguments[at], argument->size, argument->kind == BYTES ? argument->bytes : NULL);
        kernel->arguments[at].kind = argument->kind;
    }
    return clone;
}

static cl_int on_clRetainKernel(cl_kernel handle)
{
    pthread_mutex_lock(&state_lock);
    Kernel *kernel = map_get(&kernels, handle);
    if (kernel)
        kernel->references++;
    pthread_mutex_unlock(&state_lock);
    return CALL(clRetainKernel, handle);
}

static cl_int on_clReleaseKernel(cl_kernel handle)
{
    pthread_mutex_lock(&state_lock);
    Kernel *kernel = map_get(&kernels, handle);
    const bool is_last = kernel && --kernel->references == 0;
    if (is_last)
        map_set(&kernels, handle, NULL);
    pthread_mutex_unlock(&state_lock);
    if (is_last)
        free_kernel(kernel);
    return CALL(clReleaseKernel, handle);
}

static Argument *followed_argument(cl_kernel handle, cl_uint at)
{
    Kernel *kernel = find_kernel(handle);
    return kernel && kernel->is_followed && at < kernel->count ? &kernel->arguments[at] : NULL;
}

static cl_int on_clSetKernelArg(cl_kernel handle, cl_uint at, size_t size, const void *value)
{
    const cl_int status = CALL(clSetKernelArg, handle, at, size, value);
    Argument *argument = followed_argument(handle, at);
    if (argument && status == CL_SUCCESS)
        set_argument(argument, size, value);
    else if (argument)
        argument->kind = UNSET; /* Only the driver knows whether the old value still holds. */
    return status;
}

static cl_int on_clSetKernelArgSVMPointer(cl_kernel handle, cl_uint at, const void *pointer)
{
    Argument *argument = followed_argument(handle, at);
    if (argument)
        argument->kind = SHARED_POINTER;
    return CALL(clSetKernelArgSVMPointer, handle, at, pointer);
}

static cl_int on_clSetKernelExecInfo(cl_kernel handle, cl_uint what, size_t size, const void *value)
{
    Kernel *kernel = find_kernel(handle);
    if (kernel)
        kernel->has_hidden_memory = true;
    return CALL(clSetKernelExecInfo, handle, what, size, value);
}

/* The program calls a vendor's function, such as clSetKernelArgMemPointerINTEL, past the layer. */
static void *on_clGetExtensionFunctionAddressForPlatform(cl_platform_id platform, const char *name)
{
    void *function = CALL(clGetExtensionFunctionAddressForPlatform, platform, name);
    if (function && !strncmp(name, "clSetKernel", strlen("clSetKernel")))
        is_blind = true;
    return function;
}

typedef struct {
    event_callback function;
    void *data;
} Callback;

static void call_back(cl_event event, cl_int status, void *given)
{
    const Callback callback = *(Callback *)given;
    const bool was_in_one = is_in_a_callback;
    free(given);
    is_in_a_callback = true;
    callback.function(event, status, callback.data);
    is_in_a_callback = was_in_one;
}

static cl_int on_clSetEventCallback(cl_event event, cl_int when, event_callback function, void *data)
{
    Callback *callback = allocate(sizeof *callback);
    *callback = (Callback){function, data};
    const cl_int status = CALL(clSetEventCallback, event, when, function ? call_back : NULL, callback);
    if (status != CL_SUCCESS)
        free(callback);
    return status;
}

bool has_plain_arguments(const Kernel *kernel)
{
    bool is_plain = !kernel->has_hidden_memory && !is_blind;
    for (cl_uint at = 0; at < kernel->count; at++)
        is_plain &= kernel->arguments[at].kind == BYTES || kernel->arguments[at].kind == NO_BYTES;
    return is_plain;
}

static cl_int enqueue(const Launch *launch, axes offset, axes local, cl_event *event)
{
    Tally *tally = recording ? tally_of_launch(launch) : NULL;
    Sample *sample = tally ? begin_sample(launch, tally) : NULL;
    cl_event own = NULL, *wanted = tally ? &own : event;
    cl_int status = CL_SUCCESS;
    const bool is_swapped = enqueue_winner(launch, wanted);
    if (!is_swapped)
        status = CALL(clEnqueueNDRangeKernel, launch->queue, launch->kernel->handle, launch->rank, offset,
                      launch->global, local, launch->waits, launch->wait_list, wanted);
    if (sample)
        end_sample(sample, status == CL_SUCCESS);
    if (tally && status == CL_SUCCESS) {
        tally->swapped += is_swapped;
        count_command(tally, own, event);
    }
    return status;
}

static cl_int on_clEnqueueNDRangeKernel(cl_command_queue queue, cl_kernel handle, cl_uint rank, axes offset,
                                        axes global, axes local, EVENTS)
{
    Kernel *kernel = find_kernel(handle);
    Launch launch = {.queue = queue, .kernel = kernel, .rank = rank, .waits = waits, .wait_list = wait_list};
    bool is_usual = kernel && kernel->is_followed && global && rank >= 1 && rank <= 3;
    for (cl_uint axis = 0; is_usual && axis < rank; axis++) {
        launch.offset[axis] = offset ? offset[axis] : 0;
        launch.global[axis] = global[axis];
        launch.local[axis] = local ? local[axis] : 0;
        is_usual = global[axis] && (!local || local[axis]);
    }
    if (is_usual && ASK(clGetCommandQueueInfo, queue, CL_QUEUE_DEVICE, launch.device))
        return enqueue(&launch, offset, local, event);
    return CALL(clEnqueueNDRangeKernel, queue, handle, rank, offset, global, local, waits, wait_list, event);
}

void hook_kernels(void **hooks)
{
    HOOK(clCreateKernel);
    HOOK(clCreateKernelsInProgram);
    HOOK(clCloneKernel);
    HOOK(clRetainKernel);
    HOOK(clReleaseKernel);
    HOOK(clSetKernelArg);
    HOOK(clSetKernelArgSVMPointer);
    HOOK(clSetKernelExecInfo);
    HOOK(clGetExtensionFunctionAddressForPlatform);
    HOOK(clSetEventCallback);
    HOOK(clEnqueueNDRangeKernel);
}
