/* The part of OpenCL that the layer uses. With it, the layer builds where no headers are installed. */

#include <stddef.h>
#include <stdint.h>

typedef int32_t cl_int;
typedef uint32_t cl_uint;
typedef uint64_t cl_ulong;
typedef void *cl_platform_id, *cl_device_id, *cl_context, *cl_command_queue, *cl_mem, *cl_program;
typedef void *cl_kernel, *cl_event, *cl_sampler;
typedef void (*program_callback)(cl_program, void *);
typedef void (*event_callback)(cl_event, cl_int, void *);

enum {
    CL_SUCCESS = 0,
    CL_INVALID_VALUE = -30,
    CL_INVALID_BINARY = -42,
    CL_PLATFORM_NOT_FOUND_KHR = -1001,
    CL_COMPLETE = 0,
    CL_QUEUE_PROFILING_ENABLE = 2,
    CL_MEM_READ_WRITE = 1,
    CL_MEM_USE_HOST_PTR = 8,
    CL_MEM_ALLOC_HOST_PTR = 16,
    CL_MEM_COPY_HOST_PTR = 32,
    CL_MAP_READ = 1,
    CL_PLATFORM_VERSION = 0x0901,
    CL_DEVICE_NAME = 0x102B,
    CL_DRIVER_VERSION = 0x102D,
    CL_DEVICE_PLATFORM = 0x1031,
    CL_CONTEXT_DEVICES = 0x1081,
    CL_QUEUE_CONTEXT = 0x1090,
    CL_QUEUE_DEVICE = 0x1091,
    CL_QUEUE_PROPERTIES = 0x1093,
    CL_MEM_OBJECT_BUFFER = 0x10F0,
    CL_MEM_TYPE = 0x1100,
    CL_MEM_FLAGS = 0x1101,
    CL_MEM_SIZE = 0x1102,
    CL_MEM_HOST_PTR = 0x1103,
    CL_MEM_ASSOCIATED_MEMOBJECT = 0x1107,
    CL_MEM_OFFSET = 0x1108,
    CL_IMAGE_FORMAT = 0x1110,
    CL_IMAGE_ELEMENT_SIZE = 0x1111,
    CL_IMAGE_WIDTH = 0x1114,
    CL_IMAGE_HEIGHT = 0x1115,
    CL_IMAGE_DEPTH = 0x1116,
    CL_SAMPLER_NORMALIZED_COORDS = 0x1152,
    CL_SAMPLER_ADDRESSING_MODE = 0x1153,
    CL_SAMPLER_FILTER_MODE = 0x1154,
    CL_PROGRAM_BINARY_SIZES = 0x1165,
    CL_PROGRAM_BINARIES = 0x1166,
    CL_KERNEL_FUNCTION_NAME = 0x1190,
    CL_KERNEL_NUM_ARGS = 0x1191,
    CL_KERNEL_CONTEXT = 0x1193,
    CL_EVENT_COMMAND_EXECUTION_STATUS = 0x11D3,
    CL_PROFILING_COMMAND_START = 0x1282,
    CL_PROFILING_COMMAND_END = 0x1283,
    CL_LAYER_API_VERSION = 0x4240,
    CL_LAYER_API_VERSION_100 = 100,
};

/* How every query, and every function that enqueues a command, ends. */
#define QUERY cl_uint what, size_t room, void *answer, size_t *length
#define EVENTS cl_uint waits, const cl_event *wait_list, cl_event *event
/* An origin, a region or a grid. */
typedef const size_t *axes;

/* Each function with its place in a driver's dispatch table, its result and its parameters. */
#define FUNCTIONS(X) \
    X(1, cl_int, clGetPlatformInfo, cl_platform_id, QUERY) \
    X(3, cl_int, clGetDeviceInfo, cl_device_id, QUERY) \
    X(8, cl_int, clGetContextInfo, cl_context, QUERY) \
    X(9, cl_command_queue, clCreateCommandQueue, cl_context, cl_device_id, cl_ulong, cl_int *) \
    X(11, cl_int, clReleaseCommandQueue, cl_command_queue) \
    X(12, cl_int, clGetCommandQueueInfo, cl_command_queue, QUERY) \
    X(14, cl_mem, clCreateBuffer, cl_context, cl_ulong, size_t, void *, cl_int *) \
    X(15, cl_mem, clCreateImage2D, cl_context, cl_ulong, const void *, size_t, size_t, size_t, void *, cl_int *) \
    X(16, cl_mem, clCreateImage3D, cl_context, cl_ulong, const void *, size_t, size_t, size_t, size_t, size_t, \
      void *, cl_int *) \
    X(18, cl_int, clReleaseMemObject, cl_mem) \
    X(20, cl_int, clGetMemObjectInfo, cl_mem, QUERY) \
    X(21, cl_int, clGetImageInfo, cl_mem, QUERY) \
    X(22, cl_sampler, clCreateSampler, cl_context, cl_uint, cl_uint, cl_uint, cl_int *) \
    X(25, cl_int, clGetSamplerInfo, cl_sampler, QUERY) \
    X(26, cl_program, clCreateProgramWithSource, cl_context, cl_uint, const char **, const size_t *, cl_int *) \
    X(27, cl_program, clCreateProgramWithBinary, cl_context, cl_uint, const cl_device_id *, const size_t *, \
      const unsigned char **, cl_int *, cl_int *) \
    X(28, cl_int, clRetainProgram, cl_program) \
    X(29, cl_int, clReleaseProgram, cl_program) \
    X(30, cl_int, clBuildProgram, cl_program, cl_uint, const cl_device_id *, const char *, program_callback, void *) \
    X(32, cl_int, clGetProgramInfo, cl_program, QUERY) \
    X(34, cl_kernel, clCreateKernel, cl_program, const char *, cl_int *) \
    X(35, cl_int, clCreateKernelsInProgram, cl_program, cl_uint, cl_kernel *, cl_uint *) \
    X(36, cl_int, clRetainKernel, cl_kernel) \
    X(37, cl_int, clReleaseKernel, cl_kernel) \
    X(38, cl_int, clSetKernelArg, cl_kernel, cl_uint, size_t, const void *) \
    X(39, cl_int, clGetKernelInfo, cl_kernel, QUERY) \
    X(41, cl_int, clWaitForEvents, cl_uint, const cl_event *) \
    X(42, cl_int, clGetEventInfo, cl_event, QUERY) \
    X(43, cl_int, clRetainEvent, cl_event) \
    X(44, cl_int, clReleaseEvent, cl_event) \
    X(45, cl_int, clGetEventProfilingInfo, cl_event, QUERY) \
    X(46, cl_int, clFlush, cl_command_queue) \
    X(47, cl_int, clFinish, cl_command_queue) \
    X(48, cl_int, clEnqueueReadBuffer, cl_command_queue, cl_mem, cl_uint, size_t, size_t, void *, EVENTS) \
    X(49, cl_int, clEnqueueWriteBuffer, cl_command_queue, cl_mem, cl_uint, size_t, size_t, const void *, EVENTS) \
    X(50, cl_int, clEnqueueCopyBuffer, cl_command_queue, cl_mem, cl_mem, size_t, size_t, size_t, EVENTS) \
    X(51, cl_int, clEnqueueReadImage, cl_command_queue, cl_mem, cl_uint, axes, axes, size_t, size_t, void *, EVENTS) \
    X(52, cl_int, clEnqueueWriteImage, cl_command_queue, cl_mem, cl_uint, axes, axes, size_t, size_t, \
      const void *, EVENTS) \
    X(53, cl_int, clEnqueueCopyImage, cl_command_queue, cl_mem, cl_mem, axes, axes, axes, EVENTS) \
    X(54, cl_int, clEnqueueCopyImageToBuffer, cl_command_queue, cl_mem, cl_mem, axes, axes, size_t, EVENTS) \
    X(55, cl_int, clEnqueueCopyBufferToImage, cl_command_queue, cl_mem, cl_mem, size_t, axes, axes, EVENTS) \
    X(56, void *, clEnqueueMapBuffer, cl_command_queue, cl_mem, cl_uint, cl_ulong, size_t, size_t, EVENTS, cl_int *) \
    X(57, void *, clEnqueueMapImage, cl_command_queue, cl_mem, cl_uint, cl_ulong, axes, axes, size_t *, size_t *, \
      EVENTS, cl_int *) \
    X(58, cl_int, clEnqueueUnmapMemObject, cl_command_queue, cl_mem, void *, EVENTS) \
    X(59, cl_int, clEnqueueNDRangeKernel, cl_command_queue, cl_kernel, cl_uint, axes, axes, axes, EVENTS) \
    X(81, cl_int, clSetEventCallback, cl_event, cl_int, event_callback, void *) \
    X(82, cl_mem, clCreateSubBuffer, cl_mem, cl_ulong, cl_uint, const void *, cl_int *) \
    X(83, cl_int, clSetMemObjectDestructorCallback, cl_mem, void (*)(cl_mem, void *), void *) \
    X(84, cl_event, clCreateUserEvent, cl_context, cl_int *) \
    X(85, cl_int, clSetUserEventStatus, cl_event, cl_int) \
    X(86, cl_int, clEnqueueReadBufferRect, cl_command_queue, cl_mem, cl_uint, axes, axes, axes, size_t, size_t, \
      size_t, size_t, void *, EVENTS) \
    X(87, cl_int, clEnqueueWriteBufferRect, cl_command_queue, cl_mem, cl_uint, axes, axes, axes, size_t, size_t, \
      size_t, size_t, const void *, EVENTS) \
    X(96, cl_mem, clCreateImage, cl_context, cl_ulong, const void *, const void *, void *, cl_int *) \
    X(98, cl_int, clCompileProgram, cl_program, cl_uint, const cl_device_id *, const char *, cl_uint, \
      const cl_program *, const char **, program_callback, void *) \
    X(99, cl_program, clLinkProgram, cl_context, cl_uint, const cl_device_id *, const char *, cl_uint, \
      const cl_program *, program_callback, void *, cl_int *) \
    X(102, cl_int, clEnqueueFillBuffer, cl_command_queue, cl_mem, const void *, size_t, size_t, size_t, EVENTS) \
    X(105, cl_int, clEnqueueMarkerWithWaitList, cl_command_queue, EVENTS) \
    X(107, void *, clGetExtensionFunctionAddressForPlatform, cl_platform_id, const char *) \
    X(123, cl_command_queue, clCreateCommandQueueWithProperties, cl_context, cl_device_id, const cl_ulong *, cl_int *) \
    X(133, cl_sampler, clCreateSamplerWithProperties, cl_context, const cl_ulong *, cl_int *) \
    X(134, cl_int, clSetKernelArgSVMPointer, cl_kernel, cl_uint, const void *) \
    X(135, cl_int, clSetKernelExecInfo, cl_kernel, cl_uint, size_t, const void *) \
    X(137, cl_kernel, clCloneKernel, cl_kernel, cl_int *) \
    X(146, cl_mem, clCreateBufferWithProperties, cl_context, const cl_ulong *, cl_ulong, size_t, void *, cl_int *) \
    X(147, cl_mem, clCreateImageWithProperties, cl_context, const cl_ulong *, cl_ulong, const void *, const void *, \
      void *, cl_int *)

#define DECLARE(place, result, name, ...) \
    enum { PLACE_##name = place }; \
    typedef result (*name##_function)(__VA_ARGS__);
FUNCTIONS(DECLARE)

/* The entries of a dispatch table under OpenCL 1.2, 2.0, 2.1 and 3.0. */
enum { ENTRIES_1_2 = 109, ENTRIES_2_0 = 136, ENTRIES_2_1 = 144, ENTRIES_3_0 = 149 };
