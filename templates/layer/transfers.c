/* Records the commands that move data. Each buffer has a tally for each kind. */

#include "layer.h"

/* Passes a command's events on, but takes the new one for the layer. */
#define OWN_EVENT waits, wait_list, &own

static cl_int counted(cl_int status, const char *kind, cl_mem memory, size_t bytes, const cl_event *own,
                      cl_event *event)
{
    if (status != CL_SUCCESS)
        return status;
    const Tally *buffer = tally_of_memory(memory);
    const uint64_t buffer_key = buffer ? buffer->key : 0;
    bool is_new;
    Tally *tally = tally_for(hash_of(buffer_key, kind, strlen(kind)), &is_new);
    if (tally && is_new)
        describe(tally, "\"transfer\": \"%s\", \"of\": \"%016lx\"", kind, buffer_key);
    if (tally)
        tally->bytes += bytes;
    count_command(tally, *own, event);
    return status;
}

static size_t volume(axes region)
{
    return region ? region[0] * region[1] * region[2] : 0;
}

static size_t image_bytes(cl_int status, cl_mem image, axes region)
{
    size_t pixel;
    const bool is_known = status == CL_SUCCESS && ASK(clGetImageInfo, image, CL_IMAGE_ELEMENT_SIZE, pixel);
    return is_known ? pixel * volume(region) : 0;
}

/* So cltune can tell whether the program gets the same results with its winners. */
static void hash_what_was_read(bool has_arrived, const void *host, size_t size)
{
    if (has_arrived && table->hashes_reads)
        table->read_hash += hash_of(0, host, size);
}

static const char *kind_of_map(cl_ulong flags)
{
    return flags == CL_MAP_READ ? "map to read" : "map to write";
}

static cl_int on_clEnqueueWriteBuffer(cl_command_queue queue, cl_mem buffer, cl_uint blocks, size_t start, size_t size,
                                      const void *host, EVENTS)
{
    cl_event own;
    const cl_int status = CALL(clEnqueueWriteBuffer, queue, buffer, blocks, start, size, host, OWN_EVENT);
    return counted(status, "write", buffer, size, &own, event);
}

static cl_int on_clEnqueueReadBuffer(cl_command_queue queue, cl_mem buffer, cl_uint blocks, size_t start, size_t size,
                                     void *host, EVENTS)
{
    cl_event own;
    const cl_int status = CALL(clEnqueueReadBuffer, queue, buffer, blocks, start, size, host, OWN_EVENT);
    hash_what_was_read(status == CL_SUCCESS && blocks, host, size);
    return counted(status, "read", buffer, size, &own, event);
}

static cl_int on_clEnqueueWriteBufferRect(cl_command_queue queue, cl_mem buffer, cl_uint blocks, axes origin,
                                          axes host_origin, axes region, size_t row, size_t slice, size_t host_row,
                                          size_t host_slice, const void *host, EVENTS)
{
    cl_event own;
    const cl_int status = CALL(clEnqueueWriteBufferRect, queue, buffer, blocks, origin, host_origin, region, row, slice,
                               host_row, host_slice, host, OWN_EVENT);
    return counted(status, "write", buffer, volume(region), &own, event);
}

static cl_int on_clEnqueueReadBufferRect(cl_command_queue queue, cl_mem buffer, cl_uint blocks, axes origin,
                                         axes host_origin, axes region, size_t row, size_t slice, size_t host_row,
                                         size_t host_slice, void *host, EVENTS)
{
    cl_event own;
    const cl_int status = CALL(clEnqueueReadBufferRect, queue, buffer, blocks, origin, host_origin, region, row, slice,
                               host_row, host_slice, host, OWN_EVENT);
    return counted(status, "read", buffer, volume(region), &own, event);
}

static cl_int on_clEnqueueWriteImage(cl_command_queue queue, cl_mem image, cl_uint blocks, axes origin, axes region,
                                     size_t row, size_t slice, const void *host, EVENTS)
{
    cl_event own;
    const cl_int status = CALL(clEnqueueWriteImage, queue, image, blocks, origin, region, row, slice, host, OWN_EVENT);
    return counted(status, "write", image, image_bytes(status, image, region), &own, event);
}

static cl_int on_clEnqueueReadImage(cl_command_queue queue, cl_mem image, cl_uint blocks, axes origin, axes region,
                                    size_t row, size_t slice, void *host, EVENTS)
{
    cl_event own;
    const cl_int status = CALL(clEnqueueReadImage, queue, image, blocks, origin, region, row, slice, host, OWN_EVENT);
    return counted(status, "read", image, image_bytes(status, image, region), &own, event);
}

static void *on_clEnqueueMapBuffer(cl_command_queue queue, cl_mem buffer, cl_uint blocks, cl_ulong flags, size_t start,
                                   size_t size, EVENTS, cl_int *status)
{
    cl_event own;
    void *host = CALL(clEnqueueMapBuffer, queue, buffer, blocks, flags, start, size, OWN_EVENT, status);
    hash_what_was_read(host && blocks && flags == CL_MAP_READ, host, size);
    if (host)
        counted(CL_SUCCESS, kind_of_map(flags), buffer, size, &own, event);
    return host;
}

static void *on_clEnqueueMapImage(cl_command_queue queue, cl_mem image, cl_uint blocks, cl_ulong flags, axes origin,
                                  axes region, size_t *row, size_t *slice, EVENTS, cl_int *status)
{
    cl_event own;
    void *host = CALL(clEnqueueMapImage, queue, image, blocks, flags, origin, region, row, slice, OWN_EVENT, status);
    if (host)
        counted(CL_SUCCESS, kind_of_map(flags), image, image_bytes(CL_SUCCESS, image, region), &own, event);
    return host;
}

static cl_int on_clEnqueueUnmapMemObject(cl_command_queue queue, cl_mem memory, void *host, EVENTS)
{
    cl_event own;
    const cl_int status = CALL(clEnqueueUnmapMemObject, queue, memory, host, OWN_EVENT);
    return counted(status, "unmap", memory, 0, &own, event);
}

static cl_int on_clEnqueueFillBuffer(cl_command_queue queue, cl_mem buffer, const void *pattern, size_t pattern_size,
                                     size_t start, size_t size, EVENTS)
{
    cl_event own;
    const cl_int status = CALL(clEnqueueFillBuffer, queue, buffer, pattern, pattern_size, start, size, OWN_EVENT);
    return counted(status, "fill", buffer, size, &own, event);
}

static cl_int on_clEnqueueCopyBuffer(cl_command_queue queue, cl_mem from, cl_mem to, size_t from_start, size_t to_start,
                                     size_t size, EVENTS)
{
    cl_event own;
    const cl_int status = CALL(clEnqueueCopyBuffer, queue, from, to, from_start, to_start, size, OWN_EVENT);
    return counted(status, "copy", to, size, &own, event);
}

static cl_int on_clEnqueueCopyImage(cl_command_queue queue, cl_mem from, cl_mem to, axes from_origin, axes to_origin,
                                    axes region, EVENTS)
{
    cl_event own;
    const cl_int status = CALL(clEnqueueCopyImage, queue, from, to, from_origin, to_origin, region, OWN_EVENT);
    return counted(status, "copy", to, image_bytes(status, to, region), &own, event);
}

static cl_int on_clEnqueueCopyImageToBuffer(cl_command_queue queue, cl_mem image, cl_mem buffer, axes origin,
                                            axes region, size_t start, EVENTS)
{
    cl_event own;
    const cl_int status = CALL(clEnqueueCopyImageToBuffer, queue, image, buffer, origin, region, start, OWN_EVENT);
    return counted(status, "copy", buffer, image_bytes(status, image, region), &own, event);
}

static cl_int on_clEnqueueCopyBufferToImage(cl_command_queue queue, cl_mem buffer, cl_mem image, size_t start,
                                            axes origin, axes region, EVENTS)
{
    cl_event own;
    const cl_int status = CALL(clEnqueueCopyBufferToImage, queue, buffer, image, start, origin, region, OWN_EVENT);
    return counted(status, "copy", image, image_bytes(status, image, region), &own, event);
}

void hook_transfers(void **hooks)
{
    HOOK(clEnqueueWriteBuffer);
    HOOK(clEnqueueReadBuffer);
    HOOK(clEnqueueWriteBufferRect);
    HOOK(clEnqueueReadBufferRect);
    HOOK(clEnqueueWriteImage);
    HOOK(clEnqueueReadImage);
    HOOK(clEnqueueMapBuffer);
    HOOK(clEnqueueMapImage);
    HOOK(clEnqueueUnmapMemObject);
    HOOK(clEnqueueFillBuffer);
    HOOK(clEnqueueCopyBuffer);
    HOOK(clEnqueueCopyImage);
    HOOK(clEnqueueCopyImageToBuffer);
    HOOK(clEnqueueCopyBufferToImage);
}
