## Sets the kernels' arguments and enqueues them: one function for each distinct chunk plan.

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
