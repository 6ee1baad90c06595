/* Images and samplers. An image is copied from its buffer before a launch, and back after it. */

typedef struct {
    int buffer, loads, stores;
    cl_mem_flags access;
    cl_mem_object_type type;
    cl_image_format format;
} cltune_image_kind;

static inline cl_int cltune_copy_image(cltune_lane *lane, const cltune_image *image, int buffer, int stores)
{
    const size_t origin[3] = {0, 0, 0};
    const size_t region[3] = {(size_t)image->region[0], (size_t)image->region[1], (size_t)image->region[2]};
    cltune_memory memory;
    cl_int error = CL_SUCCESS;
    CLTUNE_TRY(cltune_memory_of(lane, buffer, &memory));
    cl_mem pixels = memory.wrapped ? memory.wrapped : memory.buffer;
    if (memory.pointer)
        pixels = clCreateBuffer(memory.context, (stores ? CL_MEM_READ_WRITE : CL_MEM_READ_ONLY) | CL_MEM_USE_HOST_PTR,
                                (size_t)lane->bytes[buffer], memory.pointer, NULL);
#ifdef CL_VERSION_2_0
    if (!pixels) {
        /* The driver refused to wrap shared virtual memory, so copy through the host. */
        if (memory.shared)
            CLTUNE_TRY(clEnqueueSVMMap(lane->queue, CL_TRUE, stores ? CL_MAP_WRITE : CL_MAP_READ, memory.shared,
                                       (size_t)lane->bytes[buffer], 0, NULL, NULL));
        error = stores ? clEnqueueReadImage(lane->queue, image->image, CL_TRUE, origin, region, 0, 0, memory.pointer, CLTUNE_EVENTS(lane))
                       : clEnqueueWriteImage(lane->queue, image->image, CL_TRUE, origin, region, 0, 0, memory.pointer, CLTUNE_EVENTS(lane));
        if (memory.shared)
            CLTUNE_TRY(clEnqueueSVMUnmap(lane->queue, memory.shared, 0, NULL, NULL));
        return cltune_enqueued(lane, error);
    }
#endif
    error = stores ? clEnqueueCopyImageToBuffer(lane->queue, image->image, pixels, origin, region, 0, CLTUNE_EVENTS(lane))
                   : clEnqueueCopyBufferToImage(lane->queue, pixels, image->image, 0, origin, region, CLTUNE_EVENTS(lane));
    if (memory.pointer)
        clReleaseMemObject(pixels);
    return cltune_enqueued(lane, error);
}

static inline cl_int cltune_pass_image(cltune_lane *lane, cl_uint position, const cltune_image_kind *kinds, int number,
                                       long long width, long long height, long long depth)
{
    const cltune_image_kind *kind = &kinds[number];
    const long long region[3] = {width, height, depth};
    cltune_image *image = &lane->images[number];
    lane->has_scratch = 1;
    if (!image->image || memcmp(image->region, region, sizeof region)) {
        cl_image_desc shape;
        cl_int error;
        memset(&shape, 0, sizeof shape);
        shape.image_type = kind->type;
        shape.image_width = (size_t)width;
        shape.image_height = (size_t)height;
        shape.image_depth = (size_t)depth;
        if (image->image)
            clReleaseMemObject(image->image);
        memcpy(image->region, region, sizeof region);
        image->image = clCreateImage(lane->state->context, kind->access, &kind->format, &shape, NULL, &error);
        lane->was_refused = error != CL_SUCCESS;
        CLTUNE_TRY(error);
    }
    if (kind->loads)
        CLTUNE_TRY(cltune_copy_image(lane, image, kind->buffer, 0));
    image->stores_into = kind->stores ? kind->buffer + 1 : 0;
    return clSetKernelArg(lane->kernel, position, sizeof(cl_mem), &image->image);
}

static inline cl_int cltune_store_images(cltune_lane *lane)
{
    for (cltune_image *image = lane->images; image < lane->images + lane->state->space->image_count; image++) {
        const int buffer = image->stores_into - 1;
        image->stores_into = 0;
        if (buffer >= 0)
            CLTUNE_TRY(cltune_copy_image(lane, image, buffer, 1));
    }
    return CL_SUCCESS;
}

static inline cl_int cltune_pass_sampler(cltune_lane *lane, cl_uint position, int number, cl_bool normalized,
                                         cl_addressing_mode addressing, cl_filter_mode filter)
{
    cl_int error = CL_SUCCESS;
    if (!lane->samplers[number])
        lane->samplers[number] = clCreateSampler(lane->state->context, normalized, addressing, filter, &error);
    CLTUNE_TRY(error);
    return clSetKernelArg(lane->kernel, position, sizeof(cl_sampler), &lane->samplers[number]);
}
