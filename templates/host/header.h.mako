<%namespace name="ways" file="strategies.mako"/>\
<%
    import re

    overlap = plan.overlap
    shared = [b for b in plan.buffers if b.role != "scratch"]
    cut = overlap.cut if overlap else ()
    merged = [b for b in shared if overlap and b.is_output and b.name not in cut]
    place = {b.name: number for number, b in enumerate(capacities)}
    used_strategies = list(dict.fromkeys(plan.memory(b) for b in capacities))
    has_svm = any(name.startswith("svm") for name in used_strategies)
    parameters = ", ".join(f"{'' if b.is_output else 'const '}{c.type_of(b.dtype)} *{b.name}_array" for b in shared)
    arguments = ", ".join(f"{b.name}_array" for b in shared)
    sizes = "".join(f", long long {name}_size" for name in dims)

    def function(strategy, part, names=()):
        """Marks as used the parameters that this strategy has no need of."""
        body = capture(getattr(ways, strategy), part)
        spare = [n for n in names if not re.search(rf"(?<![>\w]){n}\b", body)]
        return "    cl_int error = CL_SUCCESS;\n" + "".join(f"    (void){n};\n" for n in spare) + body

    def row_bytes(buffer):
        return buffer.nbytes // buffer.shape[0]
%>\
/*
% for line in summary:
 * ${c.comment(line)}
% endfor
 *
 *     ${p}_state state;
 *     ${p}_create(&state, context, device${"".join(f", {n}" for n in dims.values())});
 *     ${p}_run(&state, ${", ".join(b.name for b in shared)});    as often as you like
 *     ${p}_release(&state);
 *
% for b in shared:
 * ${b.name}: ${b.role}, ${c.comment(str(b.dtype))}${"".join(f"[{n}]" for n in b.shape)}
% endfor
 *
 * Arrays are row-major with no padding, and an output must not overlap another array. Each function
 * returns an OpenCL error code. A state serves one thread at a time. Link with -lOpenCL,
 * OpenCL.lib or -framework OpenCL.
% if overlap:
 * With OpenMP (-fopenmp), each of the ${lanes} queues gets a host thread, as it had when it was tuned.
% endif
 */
#ifndef ${P}_CLTUNE_H
#define ${P}_CLTUNE_H

#ifndef CL_TARGET_OPENCL_VERSION
#define CL_TARGET_OPENCL_VERSION 300
#endif
#ifdef __APPLE__
#ifndef CL_SILENCE_DEPRECATION
#define CL_SILENCE_DEPRECATION
#endif
#include <OpenCL/opencl.h>
#else
#include <CL/cl.h>
#endif
% if has_svm:
#ifndef CL_VERSION_2_0
#error "Shared virtual memory needs CL_TARGET_OPENCL_VERSION 200 or later."
#endif
% endif
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* The one size that this header is valid for. */
% for name, length in dims.items():
#define ${P}_SIZE_${name} ${length}
% endfor

#define ${TRY}(call) do { const cl_int failure = (call); if (failure != CL_SUCCESS) return failure; } while (0)

typedef struct {
    cl_mem memory;
    cl_mem wrapped;  /* the caller's array, during a call */
    cl_mem locked;   /* page-locked staging, mapped at `host` */
    cl_mem_flags access;
    void *host, *allocation;
    void *shared, *pointer;  /* shared virtual memory: our own, and what the kernel is given */
} ${p}_buffer;

typedef struct {
    cl_command_queue queue;
    cl_kernel kernels[${len(kernels)}];
    ${p}_buffer buffers[${len(capacities)}];  /* ${", ".join(place)} */
% if images:
    cl_mem images[${len(images)}];
% endif
} ${p}_lane;

typedef struct {
    cl_context context;
    cl_program program;
    ${p}_lane lanes[${lanes}];
% for b in merged:
    ${c.number_type(b.dtype)} *${b.name}_parts;
% endfor
} ${p}_state;

static inline cl_int ${p}_build(${p}_state *state, cl_device_id device)
{
    static const char *source[] = {
% for line in c.strings(plan.source):
        ${line},
% endfor
    };
    cl_int error;
    state->program = clCreateProgramWithSource(state->context, sizeof source / sizeof *source, source, NULL, &error);
    ${TRY}(error);
    return clBuildProgram(state->program, 1, &device, ${c.string(" ".join(["-w", *plan.options]))}, NULL, NULL);
}
% for strategy in used_strategies:

/* The memory strategy ${strategy}. */
static inline cl_int ${p}_create_${strategy}(cl_context context, cl_command_queue queue, ${p}_buffer *buffer,
        cl_mem_flags access, size_t bytes)
{
${function(strategy, "create", ["context", "queue", "access"])}\
}
  % if any(plan.memory(b) == strategy for b in shared):

static inline cl_int ${p}_send_${strategy}(cl_context context, cl_command_queue queue, ${p}_buffer *buffer,
        void *array, size_t bytes, int is_input, int may_wrap)
{
${function(strategy, "send", ["context", "queue", "may_wrap"])}\
}
  % endif
  % if any(plan.memory(b) == strategy and b.is_output for b in shared):

static inline cl_int ${p}_fetch_${strategy}(cl_command_queue queue, ${p}_buffer *buffer,
        void *array, size_t offset, size_t bytes)
{
${function(strategy, "fetch")}\
}
  % endif
% endfor

static inline cl_int ${p}_pass(cl_kernel kernel, cl_uint position, const ${p}_buffer *buffer)
{
% if has_svm:
    if (buffer->pointer)
        return clSetKernelArgSVMPointer(kernel, position, buffer->pointer);
% endif
    return clSetKernelArg(kernel, position, sizeof(cl_mem), buffer->wrapped ? &buffer->wrapped : &buffer->memory);
}
% if images:

static inline cl_int ${p}_fill_image(${p}_state *state, ${p}_lane *lane, const ${p}_buffer *buffer, cl_mem *image,
        cl_channel_type channel, size_t width, size_t height, size_t bytes)
{
    const size_t origin[3] = {0, 0, 0}, region[3] = {width, height, 1};
    cl_mem source = buffer->wrapped ? buffer->wrapped : buffer->memory;
    cl_int error = CL_SUCCESS;
    if (!*image) {
        const cl_image_format format = {CL_R, channel};
        cl_image_desc shape;
        memset(&shape, 0, sizeof shape);
        shape.image_type = CL_MEM_OBJECT_IMAGE2D;
        shape.image_width = width;
        shape.image_height = height;
        *image = clCreateImage(state->context, CL_MEM_READ_ONLY, &format, &shape, NULL, &error);
        ${TRY}(error);
    }
    if (buffer->pointer) {
        source = clCreateBuffer(state->context, CL_MEM_READ_ONLY | CL_MEM_USE_HOST_PTR, bytes, buffer->pointer, &error);
        ${TRY}(error);
    }
    error = clEnqueueCopyBufferToImage(lane->queue, source, *image, 0, origin, region, 0, NULL, NULL);
    if (buffer->pointer)
        clReleaseMemObject(source);
    return error;
}
% endif
% for number, part in enumerate(parts):

static inline cl_int ${p}_launch_${number}(${p}_state *state, ${p}_lane *lane)
{
  % if not part.images:
    (void)state;
  % endif
  % for launch in part.launches:
    {
        cl_kernel kernel = lane->kernels[${kernels.index(launch.kernel)}];
        const size_t grid[] = {${", ".join(map(str, launch.global_size))}}${f", group[] = {{{', '.join(map(str, launch.local_size))}}}" if launch.local_size else ""};
    % for position, argument in enumerate(launch.args):
      % if isinstance(argument, str):
        ${TRY}(${p}_pass(kernel, ${position}, &lane->buffers[${place[argument]}]));
      % elif isinstance(argument, Image):
<% b = part.images[argument]; image = f"&lane->images[{images.index(b)}]" %>\
        ${TRY}(${p}_fill_image(state, lane, &lane->buffers[${place[b.name]}], ${image},
                CL_${channels[b.dtype.name]}, ${b.shape[1]}, ${b.shape[0]}, ${b.nbytes}));
        ${TRY}(clSetKernelArg(kernel, ${position}, sizeof(cl_mem), ${image}));
      % elif isinstance(argument, LocalBytes):
        ${TRY}(clSetKernelArg(kernel, ${position}, ${argument.nbytes}, NULL));
      % else:
        ${c.constant(f"value{position}", argument)};
        ${TRY}(clSetKernelArg(kernel, ${position}, sizeof value${position}, &value${position}));
      % endif
    % endfor
        ${TRY}(clEnqueueNDRangeKernel(lane->queue, kernel, ${len(launch.global_size)}, NULL, grid, ${"group" if launch.local_size else "NULL"}, 0, NULL, NULL));
    }
  % endfor
    return clFlush(lane->queue);
}
% endfor

static inline int ${p}_overlap(const void *a, size_t a_bytes, const void *b, size_t b_bytes)
{
    return (uintptr_t)a < (uintptr_t)b + b_bytes && (uintptr_t)b < (uintptr_t)a + a_bytes;
}
% if overlap:

/* A chunk reads `rows` from `first` on. Its outputs hold for `kept` rows, after `skipped` of halo. */
static const struct {
    size_t first, rows, skipped, kept;
    cl_int (*launch)(${p}_state *, ${p}_lane *);
} ${p}_chunks[] = {
  % for chunk in overlap.chunks:
    {${chunk.rows.start}, ${len(chunk.rows)}, ${chunk.kept.start - chunk.rows.start}, ${len(chunk.kept)}, ${p}_launch_${parts.index(chunk.plan)}},
  % endfor
};
% endif
<%
    chunk = f"{p}_chunks[number]"

    def where(b, first):
        if b in merged:
            return f"(char *)state->{b.name}_parts + (size_t)number * {b.nbytes}"
        return f"(char *){b.name}_array + {first} * {row_bytes(b)}" if b.name in cut else f"(void *){b.name}_array"

    def may_wrap(b):
        # Two buffers over the same host memory are undefined.
        if overlap and (overlap.has_halo or b.name not in cut):
            return "0"
        earlier = [o for o in shared[: shared.index(b)] if o.role == b.role == "in"]
        return " && ".join(f"!{p}_overlap({b.name}_array, {b.nbytes}, {o.name}_array, {o.nbytes})" for o in earlier) or "1"
%>\

static inline cl_int ${p}_begin(${p}_state *state, int number, ${parameters})
{
    ${p}_lane *lane = &state->lanes[number % ${lanes}];
% for b in merged:
    (void)${b.name}_array;
% endfor
% for b in shared:
    ${TRY}(${p}_send_${plan.memory(b)}(state->context, lane->queue, &lane->buffers[${place[b.name]}],
            ${where(b, f"{chunk}.first")}, ${f"{chunk}.rows * {row_bytes(b)}" if b.name in cut else b.nbytes}, ${int(b.is_input)}, ${may_wrap(b)}));
% endfor
    return ${f"{chunk}.launch" if overlap else f"{p}_launch_0"}(state, lane);
}

/* Leaves the lane idle, also after an earlier `error`, which it passes on. */
static inline cl_int ${p}_end(${p}_state *state, int number, cl_int error${"".join(f", {c.type_of(b.dtype)} *{b.name}_array" for b in shared if b.is_output and b not in merged)})
{
    ${p}_lane *lane = &state->lanes[number % ${lanes}];
% for b in (b for b in shared if b.is_output):
    if (error == CL_SUCCESS)
        error = ${p}_fetch_${plan.memory(b)}(lane->queue, &lane->buffers[${place[b.name]}], ${where(b, f"({chunk}.first + {chunk}.skipped)")},
                ${f"{chunk}.skipped * {row_bytes(b)}, {chunk}.kept * {row_bytes(b)}" if b.name in cut else f"0, {b.nbytes}"});
% endfor
    const cl_int finished = clFinish(lane->queue);
    for (int i = 0; i < ${len(capacities)}; i++) {
        if (lane->buffers[i].wrapped)
            clReleaseMemObject(lane->buffers[i].wrapped);
        lane->buffers[i].wrapped = NULL;
    }
    return error == CL_SUCCESS ? finished : error;
}
<% outputs = "".join(f", {b.name}_array" for b in shared if b.is_output and b not in merged) %>\

/* Returns when the outputs are complete. */
static inline cl_int ${p}_run(${p}_state *state, ${parameters})
{
    if (!state || !state->program || ${" || ".join(f"!{b.name}_array" for b in shared)})
        return CL_INVALID_VALUE;
% for number, b in enumerate(shared):
  % for other in (o for o in shared[:number] if b.is_output or o.is_output):
    if (${p}_overlap(${b.name}_array, ${b.nbytes}, ${other.name}_array, ${other.nbytes}))
        return CL_MEM_COPY_OVERLAP;
  % endfor
% endfor
% if not overlap:
    return ${p}_end(state, 0, ${p}_begin(state, 0, ${arguments})${outputs});
% else:
<% count = len(overlap.chunks) %>\
    cl_int errors[${count}];
#ifdef _OPENMP
    int lane;  /* MSVC's C compiler wants it declared here. */
    #pragma omp parallel for num_threads(${lanes})
    for (lane = 0; lane < ${lanes}; lane++)
        for (int number = lane; number < ${count}; number += ${lanes})
            errors[number] = ${p}_end(state, number, ${p}_begin(state, number, ${arguments})${outputs});
#else
    /* A chunk is fetched only when its lane is needed again, so the others stay busy. */
    for (int number = 0; number < ${count} + ${lanes}; number++) {
        if (number >= ${lanes})
            errors[number - ${lanes}] = ${p}_end(state, number - ${lanes}, errors[number - ${lanes}]${outputs});
        if (number < ${count})
            errors[number] = ${p}_begin(state, number, ${arguments});
    }
#endif
    for (int number = 0; number < ${count}; number++)
        ${TRY}(errors[number]);
  % for b in merged:
<% number_t, values = c.number_type(b.dtype), c.number_count(b) %>\
    for (size_t i = 0; i < ${values}; i++) {
        ${number_t} all = state->${b.name}_parts[i];
        for (size_t number = 1; number < ${count}; number++) {
            const ${number_t} part = state->${b.name}_parts[number * ${values} + i];
    % if overlap.combine == "sum":
            all += part;
    % else:
            all = part ${"<" if overlap.combine == "min" else ">"} all${" || part != part" if "float" in number_t or "double" in number_t else ""} ? part : all;
    % endif
        }
        ((${number_t} *)${b.name}_array)[i] = all;
    }
  % endfor
    return CL_SUCCESS;
% endif
}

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
    if (state->program)
        clReleaseProgram(state->program);
    if (state->context)
        clReleaseContext(state->context);
    memset(state, 0, sizeof *state);
    return error;
}

/* Its successor is missing from OpenCL 1.2 platforms. */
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
% for number, b in enumerate(capacities):
        ${TRY}(${p}_create_${plan.memory(b)}(state->context, lane->queue, &lane->buffers[${number}], ${"CL_MEM_READ_ONLY" if b.role == "in" else "CL_MEM_READ_WRITE"}, ${b.nbytes}));
  % if b.zeroed:
        ${TRY}(clEnqueueFillBuffer(lane->queue, lane->buffers[${number}].memory, "", 1, 0, ${b.nbytes}, 0, NULL, NULL));
  % endif
% endfor
    }
    return CL_SUCCESS;
}

/* `context` may be NULL, for one of the state's own. Any other size gives CL_INVALID_VALUE. */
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

#undef ${TRY}
#endif
