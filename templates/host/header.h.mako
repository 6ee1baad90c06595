## An exported header: how to use it, the code that all headers share, and then each section's own.
<%! from tuner.codegen import c_text as c %>\
<%namespace name="interface" file="interface.mako"/>\
/*
% for section in sections:
${interface.usage(section)}\
 *
% endfor
 * Arrays are row-major with no padding, and an output must not overlap another array. Each function
 * returns an OpenCL error code. A state serves one thread at a time. Link with -lOpenCL,
 * OpenCL.lib or -framework OpenCL. The functions for you to call are at the end of this file.
 */
#if defined(${guard}) && ${guard} != 0x${contents}
#error "Another header has the names that start with ${prefix}_. Export one of the two with another --name."
#elif !defined(${guard})
#define ${guard} 0x${contents}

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
#include <limits.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
% if "sqrt(" in own or "log2(" in own:
#include <math.h>
% endif

/* The names that start with `cltune_` are shared by all headers of one version. */
#if defined(CLTUNE_VERSION) && CLTUNE_VERSION != 0x${version}
#error "Another header is from another version of cltune. Export both with the same one."
#endif
#define CLTUNE_VERSION 0x${version}

/* OpenCL 1.2 platforms lack the successors of some deprecated calls. */
#if defined(__GNUC__) || defined(__clang__)
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
#pragma GCC diagnostic ignored "-Wunused-function"
#ifdef __clang__
#pragma clang diagnostic ignored "-Wtautological-compare" /* in a space's own conditions */
#endif
#elif defined(_MSC_VER)
#pragma warning(push)
#pragma warning(disable : 4996)
#endif
% for name, text in parts.items():

#ifndef CLTUNE_HAS_${name}
#define CLTUNE_HAS_${name}
${text}\
#endif
% endfor
${own}\

#if defined(__GNUC__) || defined(__clang__)
#pragma GCC diagnostic pop
#elif defined(_MSC_VER)
#pragma warning(pop)
#endif
#endif
