## An exported header: its usage, types and kernel source, then the functions from the included files.
/*
% for line in summary:
 * ${c.comment(line)}
% endfor
 *
 *     ${p}_state state;
 *     ${p}_create(&state, context, device${"".join(f", {n}" for n in dims.values())});
 *     ${p}_run(&state, ${", ".join([*(b.name for b in shared), *plan.scalars])});    as often as you like
 *     ${p}_release(&state);
 *
% for b in shared:
 * ${b.name}: ${b.role}, ${c.comment(c.layout(b.dtype))}${"".join(f"[{n}]" for n in b.shape)}
% endfor
% for name, value in plan.scalars.items():
 * ${name}: ${c.comment(f"{c.layout(value.dtype)}, tuned at {value!s}")}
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
% if arithmetic:

${arithmetic}\
% endif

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
% if samplers:
    cl_sampler samplers[${len(samplers)}];
% endif
% for name, value in plan.scalars.items():
    ${c.variable(f"{name}_value", value.dtype)};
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
<%include file="buffers.mako"/>\
<%include file="launches.mako"/>\
<%include file="run.mako"/>\
<%include file="state.mako"/>\

#undef ${TRY}
#endif
