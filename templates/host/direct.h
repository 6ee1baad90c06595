/* Direct arrays: host memory that a device moves with no staging copy. `alloc` hands it out. */

typedef struct cltune_block {
    struct cltune_block *next;
    char *start; /* page-aligned, with padding after `bytes` */
    size_t bytes;
    void *allocation;
    cl_mem locked; /* If not NULL, `allocation` is its mapping on `queue`. */
    cl_command_queue queue;
} cltune_block;

static inline const cltune_block *cltune_block_of(const cltune_block *block, const void *array)
{
    while (block && (uintptr_t)array - (uintptr_t)block->start >= block->bytes)
        block = block->next;
    return block;
}

/* Intel's GPUs use an array in place only with padding. The bytes after an inner array belong to another. */
static inline size_t cltune_with_padding(const cltune_block *blocks, const char *array, size_t bytes)
{
    const cltune_block *block = cltune_block_of(blocks, array);
    return block && array + bytes == block->start + block->bytes ? (bytes + CLTUNE_PADDING - 1) / CLTUNE_PADDING * CLTUNE_PADDING : bytes;
}

static inline void cltune_unmap_block(cltune_block *block)
{
    if (block->allocation) {
        clEnqueueUnmapMemObject(block->queue, block->locked, block->allocation, 0, NULL, NULL);
        clFinish(block->queue);
    }
    if (block->queue)
        clReleaseCommandQueue(block->queue);
    clReleaseMemObject(block->locked);
    block->locked = NULL;
}

/* Where page-locked memory runs out, it gives ordinary memory. NULL if there is none of that either. */
static inline void *cltune_alloc(cltune_block **blocks, cl_context context, cl_device_id device, int locks, size_t bytes)
{
    const size_t whole = bytes + CLTUNE_PAGE + CLTUNE_PADDING;
    cltune_block *block = whole > bytes ? (cltune_block *)calloc(1, sizeof *block) : NULL;
    if (!block)
        return NULL;
    block->locked = locks ? clCreateBuffer(context, CL_MEM_READ_WRITE | CL_MEM_ALLOC_HOST_PTR, whole, NULL, NULL) : NULL;
    if (block->locked && (block->queue = clCreateCommandQueue(context, device, 0, NULL)) != NULL)
        block->allocation = clEnqueueMapBuffer(block->queue, block->locked, CL_TRUE, CL_MAP_READ | CL_MAP_WRITE, 0, whole, 0, NULL, NULL, NULL);
    if (block->locked && !block->allocation)
        cltune_unmap_block(block);
    if (!block->allocation && (block->allocation = malloc(whole)) == NULL) {
        free(block);
        return NULL;
    }
    block->start = (char *)block->allocation + (CLTUNE_PAGE - (uintptr_t)block->allocation % CLTUNE_PAGE) % CLTUNE_PAGE;
    if (!block->locked)
        cltune_ask_for_huge_pages(block->start, bytes);
    block->bytes = bytes;
    block->next = *blocks;
    *blocks = block;
    return block->start;
}

static inline cl_int cltune_free(cltune_block **blocks, const void *array)
{
    while (*blocks && (*blocks)->start != array)
        blocks = &(*blocks)->next;
    cltune_block *block = *blocks;
    if (!block)
        return array ? CL_INVALID_HOST_PTR : CL_SUCCESS;
    *blocks = block->next;
    if (block->locked)
        cltune_unmap_block(block);
    else
        free(block->allocation);
    free(block);
    return CL_SUCCESS;
}
