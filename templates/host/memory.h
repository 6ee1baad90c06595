/* Memory strategies: the ways of getting one array to a kernel and back. */

#ifdef __linux__
#include <sys/mman.h>
#ifndef MADV_HUGEPAGE
extern int madvise(void *, size_t, int); /* Strict C hides it. */
#endif
#endif

typedef struct {
    const struct cltune_strategy *strategy;
    cl_context context;
    cl_command_queue queue;
    cltune_pool *copiers;
    cl_mem_flags access;
    size_t capacity;
    cl_mem buffer;
    cl_mem wrapped; /* the caller's array, during a call */
    cl_mem locked;  /* page-locked staging, mapped at `host` */
    void *host, *allocation;
    void *shared, *pointer; /* shared virtual memory: our own, and what the kernel is given */
    long long zeroed_for;
    int needs_no_map;
    int fetches_later; /* under `copy`: whether `fetch` returns before the array is complete */
} cltune_memory;

/* `send` comes before the launches, also for an output. It may use the array in place if `may_wrap`. */
typedef struct cltune_strategy {
    cl_int (*create)(cltune_memory *);
    cl_int (*send)(cltune_memory *, void *array, size_t bytes, int is_input, int may_wrap);
    cl_int (*pass)(const cltune_memory *, cl_kernel, cl_uint position);
    cl_int (*fetch)(cltune_memory *, void *array, size_t offset, size_t bytes);
    void (*destroy)(cltune_memory *);
} cltune_strategy;

/* There, a kernel writes a wrapped array itself, and a map would cost a quarter of a short call. */
static inline int cltune_is_pocl_on_a_cpu(cl_device_id device)
{
    cl_platform_id platform = NULL;
    cl_device_type type = 0;
    char name[32] = "";
    clGetDeviceInfo(device, CL_DEVICE_TYPE, sizeof type, &type, NULL);
    if (type == CL_DEVICE_TYPE_CPU && clGetDeviceInfo(device, CL_DEVICE_PLATFORM, sizeof platform, &platform, NULL) == CL_SUCCESS)
        clGetPlatformInfo(platform, CL_PLATFORM_NAME, sizeof name - 1, name, NULL);
    return strcmp(name, "Portable Computing Language") == 0;
}

static inline void cltune_ask_for_huge_pages(void *start, size_t bytes)
{
    (void)start, (void)bytes;
#ifdef __linux__
    if (bytes >= 1 << 22)
        madvise(start, bytes, 14 /* MADV_HUGEPAGE, as NumPy asks for */);
#endif
}

static inline cl_int cltune_allocate_pages(cltune_memory *memory)
{
    memory->allocation = malloc(memory->capacity + 2 * CLTUNE_PAGE);
    if (!memory->allocation)
        return CL_OUT_OF_HOST_MEMORY;
    memory->host = (char *)memory->allocation + (CLTUNE_PAGE - (uintptr_t)memory->allocation % CLTUNE_PAGE);
    cltune_ask_for_huge_pages(memory->host, memory->capacity);
    return CL_SUCCESS;
}

static inline cl_int cltune_create_buffer(cltune_memory *memory, cl_mem_flags flags)
{
    cl_int error;
    memory->buffer = clCreateBuffer(memory->context, memory->access | flags, memory->capacity, NULL, &error);
    return error;
}

static inline cl_int cltune_create_on_device(cltune_memory *memory) { return cltune_create_buffer(memory, 0); }
static inline cl_int cltune_create_on_host(cltune_memory *memory) { return cltune_create_buffer(memory, CL_MEM_ALLOC_HOST_PTR); }
/* The flag is CL_MEM_USE_PERSISTENT_MEM_AMD. */
static inline cl_int cltune_create_persistent(cltune_memory *memory) { return cltune_create_buffer(memory, 1 << 6); }

static inline cl_int cltune_create_pinned(cltune_memory *memory)
{
    cl_int error;
    memory->locked = clCreateBuffer(memory->context, CL_MEM_READ_WRITE | CL_MEM_ALLOC_HOST_PTR, memory->capacity, NULL, &error);
    CLTUNE_TRY(error);
    memory->host = clEnqueueMapBuffer(memory->queue, memory->locked, CL_TRUE, CL_MAP_READ | CL_MAP_WRITE,
                                      0, memory->capacity, 0, NULL, NULL, &error);
    CLTUNE_TRY(error);
    return cltune_create_on_device(memory);
}

static inline cl_int cltune_create_nothing(cltune_memory *memory)
{
    (void)memory;
    return CL_SUCCESS;
}

static inline cl_int cltune_send_copy(cltune_memory *memory, void *array, size_t bytes, int is_input, int may_wrap)
{
    (void)may_wrap;
    return is_input ? clEnqueueWriteBuffer(memory->queue, memory->buffer, CL_FALSE, 0, bytes, array, 0, NULL, NULL) : CL_SUCCESS;
}

static inline cl_int cltune_send_pinned(cltune_memory *memory, void *array, size_t bytes, int is_input, int may_wrap)
{
    if (is_input)
        cltune_copy_bytes(memory->copiers, memory->host, array, bytes);
    return cltune_send_copy(memory, memory->host, bytes, is_input, may_wrap);
}

static inline cl_int cltune_send_mapped(cltune_memory *memory, void *array, size_t bytes, int is_input, int may_wrap)
{
    cl_int error;
    (void)may_wrap;
    if (!is_input)
        return CL_SUCCESS;
    void *mapped = clEnqueueMapBuffer(memory->queue, memory->buffer, CL_TRUE, CL_MAP_WRITE_INVALIDATE_REGION,
                                      0, bytes, 0, NULL, NULL, &error);
    CLTUNE_TRY(error);
    cltune_copy_bytes(memory->copiers, mapped, array, bytes);
    return clEnqueueUnmapMemObject(memory->queue, memory->buffer, mapped, 0, NULL, NULL);
}

static inline cl_int cltune_send_wrapped(cltune_memory *memory, void *array, size_t bytes, int is_input, int may_wrap)
{
    const cl_mem_flags flags = memory->access | CL_MEM_USE_HOST_PTR;
    /* Intel's GPUs avoid a copy only if the length is padded. */
    const size_t padded = (memory->capacity + CLTUNE_PADDING - 1) / CLTUNE_PADDING * CLTUNE_PADDING;
    cl_int error = CL_SUCCESS;
    /* Anew for each call: the host may not touch memory that a live buffer owns. */
    memory->wrapped = may_wrap ? clCreateBuffer(memory->context, flags, bytes, array, NULL) : NULL;
    if (memory->wrapped)
        return CL_SUCCESS;
    /* Copy, also if the driver refused. Intel's GPUs refuse memory that their driver allocated. */
    if (!memory->allocation)
        CLTUNE_TRY(cltune_allocate_pages(memory));
    if (!memory->buffer)
        memory->buffer = clCreateBuffer(memory->context, flags, padded, memory->host, NULL);
    if (!memory->buffer)
        memory->buffer = clCreateBuffer(memory->context, memory->access, padded, NULL, &error);
    CLTUNE_TRY(error);
    return cltune_send_mapped(memory, array, bytes, is_input, 0);
}

static inline cl_int cltune_pass_buffer(const cltune_memory *memory, cl_kernel kernel, cl_uint position)
{
    return clSetKernelArg(kernel, position, sizeof(cl_mem), memory->wrapped ? &memory->wrapped : &memory->buffer);
}

static inline cl_int cltune_fetch_copy(cltune_memory *memory, void *array, size_t offset, size_t bytes)
{
    return clEnqueueReadBuffer(memory->queue, memory->buffer, !memory->fetches_later, offset, bytes, array, 0, NULL, NULL);
}

static inline cl_int cltune_fetch_pinned(cltune_memory *memory, void *array, size_t offset, size_t bytes)
{
    CLTUNE_TRY(cltune_fetch_copy(memory, memory->host, offset, bytes));
    cltune_copy_bytes(memory->copiers, array, memory->host, bytes);
    return CL_SUCCESS;
}

/* A wrapped array needs no copy, but is current only after a map. */
static inline cl_int cltune_fetch_mapped(cltune_memory *memory, void *array, size_t offset, size_t bytes)
{
    cl_mem buffer = memory->wrapped ? memory->wrapped : memory->buffer;
    cl_int error;
    if (memory->wrapped && memory->needs_no_map)
        return CL_SUCCESS;
    void *mapped = clEnqueueMapBuffer(memory->queue, buffer, CL_TRUE, CL_MAP_READ, offset, bytes, 0, NULL, NULL, &error);
    CLTUNE_TRY(error);
    if (!memory->wrapped)
        cltune_copy_bytes(memory->copiers, array, mapped, bytes);
    return clEnqueueUnmapMemObject(memory->queue, buffer, mapped, 0, NULL, NULL);
}

static inline void cltune_destroy_buffers(cltune_memory *memory)
{
    if (memory->locked && memory->host) {
        clEnqueueUnmapMemObject(memory->queue, memory->locked, memory->host, 0, NULL, NULL);
        clFinish(memory->queue);
    }
    if (memory->locked)
        clReleaseMemObject(memory->locked);
    if (memory->buffer)
        clReleaseMemObject(memory->buffer);
    free(memory->allocation);
}

#define CLTUNE_BUFFER_STRATEGY(create, send, fetch) {create, send, cltune_pass_buffer, fetch, cltune_destroy_buffers}
#define CLTUNE_STRATEGY_copy CLTUNE_BUFFER_STRATEGY(cltune_create_on_device, cltune_send_copy, cltune_fetch_copy)
#define CLTUNE_STRATEGY_map CLTUNE_BUFFER_STRATEGY(cltune_create_on_device, cltune_send_mapped, cltune_fetch_mapped)
#define CLTUNE_STRATEGY_pinned CLTUNE_BUFFER_STRATEGY(cltune_create_pinned, cltune_send_pinned, cltune_fetch_pinned)
#define CLTUNE_STRATEGY_alloc_host CLTUNE_BUFFER_STRATEGY(cltune_create_on_host, cltune_send_mapped, cltune_fetch_mapped)
#define CLTUNE_STRATEGY_use_host CLTUNE_BUFFER_STRATEGY(cltune_create_nothing, cltune_send_wrapped, cltune_fetch_mapped)
#define CLTUNE_STRATEGY_persistent CLTUNE_BUFFER_STRATEGY(cltune_create_persistent, cltune_send_mapped, cltune_fetch_mapped)
#define CLTUNE_NO_STRATEGY {NULL, NULL, NULL, NULL, NULL}
