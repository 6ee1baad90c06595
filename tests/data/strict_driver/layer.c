/* An OpenCL layer that makes PoCL as strict as the specification allows a driver to be.

   - It aborts if two live buffers wrap the same memory, or a queue waits for an unflushed one.
   - It refuses to wrap memory that it allocated. With STRICT_WRAPS=none it wraps nothing.
   - A mapping of a device buffer is gone after its unmapping.
   - A forked child shares ALLOC_HOST_PTR memory and mappings. With STRICT_FORK=absent it lacks them. */

#define _GNU_SOURCE
#define CL_TARGET_OPENCL_VERSION 300
#include <CL/cl_layer.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { FREE, WRAP, ALLOCATION, MAPPING, UNFLUSHED, MOST = 4096 };

typedef struct {
    int kind, is_written;
    void *owner;
    char *start, *real;
    size_t bytes;
} entry;

static entry entries[MOST];
static cl_icd_dispatch real, own;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void fail(const char *rule)
{
    fprintf(stderr, "The strict driver saw %s\n", rule);
    abort();
}

static int is_set(const char *name, const char *value) { return getenv(name) && !strcmp(getenv(name), value); }

static void add(entry added)
{
    pthread_mutex_lock(&lock);
    entry *free = entries;
    while (free->kind)
        free++;
    *free = added;
    pthread_mutex_unlock(&lock);
}

/* By its owner, or else by memory that it overlaps. */
static entry *find(int kind, const void *owner, const char *start, size_t bytes)
{
    for (entry *e = entries; e < entries + MOST; e++)
        if (e->kind == kind && (owner ? e->owner == owner : e->start < start + bytes && start < e->start + e->bytes))
            return e;
    return NULL;
}

static char *drivers_pages(size_t bytes)
{
    const int is_absent = is_set("STRICT_FORK", "absent");
    char *pages = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_ANONYMOUS | (is_absent ? MAP_PRIVATE : MAP_SHARED), -1, 0);
    if (is_absent)
        madvise(pages, bytes, MADV_DONTFORK);
    return pages;
}

static void free_allocation(cl_mem buffer, void *unused)
{
    entry *e = find(ALLOCATION, buffer, NULL, 0);
    const entry freed = *e;
    e->kind = FREE;
    munmap(freed.start, freed.bytes);
}

static cl_mem create(cl_context context, cl_mem_flags flags, size_t bytes, void *start, cl_int *error)
{
    if (flags & CL_MEM_ALLOC_HOST_PTR) {
        start = drivers_pages(bytes);
        cl_mem buffer = real.clCreateBuffer(context, flags ^ CL_MEM_ALLOC_HOST_PTR ^ CL_MEM_USE_HOST_PTR, bytes, start, error);
        add((entry){.kind = ALLOCATION, .owner = buffer, .start = start, .bytes = bytes});
        real.clSetMemObjectDestructorCallback(buffer, free_allocation, NULL);
        return buffer;
    }
    if (!(flags & CL_MEM_USE_HOST_PTR))
        return real.clCreateBuffer(context, flags, bytes, start, error);
    if (is_set("STRICT_WRAPS", "none") || find(ALLOCATION, NULL, start, bytes) || find(MAPPING, NULL, start, bytes)) {
        if (error)
            *error = CL_INVALID_HOST_PTR;
        return NULL;
    }
    if (find(WRAP, NULL, start, bytes))
        fail("overlapping wraps");
    cl_mem buffer = real.clCreateBuffer(context, flags, bytes, start, error);
    add((entry){.kind = WRAP, .owner = buffer, .start = start, .bytes = bytes});
    return buffer;
}

/* Each reference of the application's has an entry. */
static cl_int retain(cl_mem buffer)
{
    const entry *e = find(WRAP, buffer, NULL, 0);
    if (e)
        add(*e);
    return real.clRetainMemObject(buffer);
}

static cl_int release(cl_mem buffer)
{
    entry *e = find(WRAP, buffer, NULL, 0);
    if (e)
        e->kind = FREE;
    return real.clReleaseMemObject(buffer);
}

static void *map(cl_command_queue queue, cl_mem buffer, cl_bool blocks, cl_map_flags flags, size_t offset, size_t bytes,
                 cl_uint count, const cl_event *waits, cl_event *event, cl_int *error)
{
    const int is_on_host = find(WRAP, buffer, NULL, 0) || find(ALLOCATION, buffer, NULL, 0);
    char *mapped = real.clEnqueueMapBuffer(queue, buffer, blocks || !is_on_host, flags, offset, bytes, count, waits, event, error);
    if (is_on_host)
        return mapped;
    char *start = memcpy(drivers_pages(bytes), mapped, bytes);
    add((entry){.kind = MAPPING, .is_written = flags != CL_MAP_READ, .start = start, .real = mapped, .bytes = bytes});
    return start;
}

static cl_int unmap(cl_command_queue queue, cl_mem buffer, void *start, cl_uint count, const cl_event *waits, cl_event *event)
{
    entry *e = find(MAPPING, NULL, start, 1);
    if (e) {
        const entry mapping = *e;
        e->kind = FREE;
        if (mapping.is_written)
            memcpy(mapping.real, start, mapping.bytes);
        munmap(start, mapping.bytes);
        start = mapping.real;
    }
    return real.clEnqueueUnmapMemObject(queue, buffer, start, count, waits, event);
}

static void enqueued(cl_command_queue queue, cl_uint count, const cl_event *waits)
{
    for (cl_uint i = 0; i < count; i++) {
        cl_command_queue other;
        real.clGetEventInfo(waits[i], CL_EVENT_COMMAND_QUEUE, sizeof other, &other, NULL);
        if (other && other != queue && find(UNFLUSHED, other, NULL, 0))
            fail("a wait for an unflushed queue");
    }
    if (!find(UNFLUSHED, queue, NULL, 0))
        add((entry){.kind = UNFLUSHED, .owner = queue});
}

static cl_int flush(cl_command_queue queue)
{
    entry *e = find(UNFLUSHED, queue, NULL, 0);
    if (e)
        e->kind = FREE;
    return real.clFlush(queue);
}

static cl_int finish(cl_command_queue queue)
{
    flush(queue);
    return real.clFinish(queue);
}

static cl_int barrier(cl_command_queue queue, cl_uint count, const cl_event *waits, cl_event *event)
{
    enqueued(queue, count, waits);
    return real.clEnqueueBarrierWithWaitList(queue, count, waits, event);
}

static cl_int launch(cl_command_queue queue, cl_kernel kernel, cl_uint rank, const size_t *offset, const size_t *grid,
                     const size_t *group, cl_uint count, const cl_event *waits, cl_event *event)
{
    enqueued(queue, count, waits);
    return real.clEnqueueNDRangeKernel(queue, kernel, rank, offset, grid, group, count, waits, event);
}

#define TRANSFER(name, call, pointer) \
    static cl_int name(cl_command_queue queue, cl_mem buffer, cl_bool blocks, size_t offset, size_t bytes, pointer array, \
                       cl_uint count, const cl_event *waits, cl_event *event) \
    { \
        enqueued(queue, count, waits); \
        if (blocks) \
            flush(queue); \
        return real.call(queue, buffer, blocks, offset, bytes, array, count, waits, event); \
    }

TRANSFER(upload, clEnqueueWriteBuffer, const void *)
TRANSFER(download, clEnqueueReadBuffer, void *)

cl_int clGetLayerInfo(cl_layer_info name, size_t room, void *value, size_t *bytes)
{
    if (name != CL_LAYER_API_VERSION)
        return CL_INVALID_VALUE;
    if (value)
        *(cl_layer_api_version *)value = CL_LAYER_API_VERSION_100;
    if (bytes)
        *bytes = sizeof(cl_layer_api_version);
    return CL_SUCCESS;
}

cl_int clInitLayer(cl_uint count, const cl_icd_dispatch *below, cl_uint *own_count, const cl_icd_dispatch **table)
{
    *own_count = count < sizeof own / sizeof(void *) ? count : sizeof own / sizeof(void *);
    memcpy(&real, below, *own_count * sizeof(void *));
    own = real;
    own.clCreateBuffer = create;
    own.clRetainMemObject = retain;
    own.clReleaseMemObject = release;
    own.clEnqueueMapBuffer = map;
    own.clEnqueueUnmapMemObject = unmap;
    own.clFlush = flush;
    own.clFinish = finish;
    own.clEnqueueBarrierWithWaitList = barrier;
    own.clEnqueueNDRangeKernel = launch;
    own.clEnqueueWriteBuffer = upload;
    own.clEnqueueReadBuffer = download;
    *table = &own;
    return CL_SUCCESS;
}

/* Newer loaders call only this one. */
cl_int clInitLayerWithProperties(cl_uint count, const cl_icd_dispatch *below, cl_uint *own_count,
                                 const cl_icd_dispatch **table, const cl_properties *properties)
{
    return clInitLayer(count, below, own_count, table);
}
