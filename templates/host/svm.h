/* The strategies with shared virtual memory. Without OpenCL 2.0's headers, `copy` takes their place. */

#ifdef CL_VERSION_2_0
static inline cl_int cltune_create_shared(cltune_memory *memory, cl_mem_flags flags)
{
    memory->pointer = memory->shared = clSVMAlloc(memory->context, memory->access | flags, memory->capacity, 0);
    return memory->shared ? CL_SUCCESS : CL_MEM_OBJECT_ALLOCATION_FAILURE;
}

static inline cl_int cltune_create_coarse(cltune_memory *memory) { return cltune_create_shared(memory, 0); }
static inline cl_int cltune_create_fine(cltune_memory *memory) { return cltune_create_shared(memory, CL_MEM_SVM_FINE_GRAIN_BUFFER); }

static inline cl_int cltune_send_coarse(cltune_memory *memory, void *array, size_t bytes, int is_input, int may_wrap)
{
    (void)may_wrap;
    if (!is_input)
        return CL_SUCCESS;
    CLTUNE_TRY(clEnqueueSVMMap(memory->queue, CL_TRUE, CL_MAP_WRITE_INVALIDATE_REGION, memory->shared, bytes, 0, NULL, NULL));
    cltune_copy_bytes(memory->copiers, memory->shared, array, bytes);
    return clEnqueueSVMUnmap(memory->queue, memory->shared, 0, NULL, NULL);
}

static inline cl_int cltune_send_fine(cltune_memory *memory, void *array, size_t bytes, int is_input, int may_wrap)
{
    (void)may_wrap;
    if (is_input && memory->pointer != array)
        cltune_copy_bytes(memory->copiers, memory->pointer, array, bytes);
    return CL_SUCCESS;
}

static inline cl_int cltune_send_system(cltune_memory *memory, void *array, size_t bytes, int is_input, int may_wrap)
{
    memory->pointer = may_wrap ? array : memory->host;
    return cltune_send_fine(memory, array, bytes, is_input, may_wrap);
}

static inline cl_int cltune_pass_pointer(const cltune_memory *memory, cl_kernel kernel, cl_uint position)
{
    return clSetKernelArgSVMPointer(kernel, position, memory->pointer);
}

static inline cl_int cltune_fetch_coarse(cltune_memory *memory, void *array, size_t offset, size_t bytes)
{
    CLTUNE_TRY(clEnqueueSVMMap(memory->queue, CL_TRUE, CL_MAP_READ, memory->shared, offset + bytes, 0, NULL, NULL));
    cltune_copy_bytes(memory->copiers, array, (char *)memory->shared + offset, bytes);
    return clEnqueueSVMUnmap(memory->queue, memory->shared, 0, NULL, NULL);
}

static inline cl_int cltune_fetch_fine(cltune_memory *memory, void *array, size_t offset, size_t bytes)
{
    CLTUNE_TRY(clFinish(memory->queue));
    if (memory->pointer != array)
        cltune_copy_bytes(memory->copiers, array, (char *)memory->pointer + offset, bytes);
    return CL_SUCCESS;
}

static inline void cltune_destroy_shared(cltune_memory *memory)
{
    if (memory->shared)
        clSVMFree(memory->context, memory->shared);
    free(memory->allocation);
}

#define CLTUNE_SVM_STRATEGY(create, send, fetch) {create, send, cltune_pass_pointer, fetch, cltune_destroy_shared}
#else
#define CLTUNE_SVM_STRATEGY(create, send, fetch) CLTUNE_NO_STRATEGY
#endif
#define CLTUNE_STRATEGY_svm_coarse CLTUNE_SVM_STRATEGY(cltune_create_coarse, cltune_send_coarse, cltune_fetch_coarse)
#define CLTUNE_STRATEGY_svm_fine CLTUNE_SVM_STRATEGY(cltune_create_fine, cltune_send_fine, cltune_fetch_fine)
#define CLTUNE_STRATEGY_svm_system CLTUNE_SVM_STRATEGY(cltune_allocate_pages, cltune_send_system, cltune_fetch_fine)
