## Sets the kernels' arguments and enqueues them: one function for each distinct chunk plan.
<%!
    import textwrap

    def indented(text):
        return textwrap.indent(text, "    ")
%>\

static inline cl_int ${p}_pass(cl_kernel kernel, cl_uint position, const ${p}_buffer *buffer)
{
% if has_svm:
    if (buffer->pointer)
        return clSetKernelArgSVMPointer(kernel, position, buffer->pointer);
% endif
    return clSetKernelArg(kernel, position, sizeof(cl_mem), buffer->wrapped ? &buffer->wrapped : &buffer->memory);
}
% if images:

static const struct {
    cl_mem_flags access;
    cl_mem_object_type type;
    cl_image_format format;
    size_t region[3], bytes;
} ${p}_images[] = {
  % for image, b in images:
<% form = image_format(image, b) %>\
    {CL_MEM_${image.access}, CL_MEM_OBJECT_IMAGE${len(form.region)}D, {CL_${form.order}, CL_${form.channel_type}}, {${", ".join(map(str, (*form.region, 1)[:3]))}}, ${b.nbytes}},
  % endfor
};

static inline cl_int ${p}_create_image(cl_context context, int number, cl_mem *image)
{
    cl_image_desc shape;
    cl_int error;
    memset(&shape, 0, sizeof shape);
    shape.image_type = ${p}_images[number].type;
    shape.image_width = ${p}_images[number].region[0];
    shape.image_height = ${p}_images[number].region[1];
    shape.image_depth = ${p}_images[number].region[2];
    *image = clCreateImage(context, ${p}_images[number].access, &${p}_images[number].format, &shape, NULL, &error);
    return error;
}

/* Copies a buffer into an image, or back if `stores`. */
static inline cl_int ${p}_copy_image(${p}_state *state, ${p}_lane *lane, int number, const ${p}_buffer *buffer, int stores)
{
    const size_t origin[3] = {0, 0, 0}, *region = ${p}_images[number].region;
    cl_mem memory = buffer->wrapped ? buffer->wrapped : buffer->memory;
    cl_int error = CL_SUCCESS;
    if (buffer->pointer) {
        memory = clCreateBuffer(state->context, (stores ? CL_MEM_READ_WRITE : CL_MEM_READ_ONLY) | CL_MEM_USE_HOST_PTR,
                                ${p}_images[number].bytes, buffer->pointer, &error);
        ${TRY}(error);
    }
    error = stores ? clEnqueueCopyImageToBuffer(lane->queue, lane->images[number], memory, origin, region, 0, 0, NULL, NULL)
                   : clEnqueueCopyBufferToImage(lane->queue, memory, lane->images[number], 0, origin, region, 0, NULL, NULL);
    if (buffer->pointer)
        clReleaseMemObject(memory);
    return error;
}
% endif
<%def name="set_argument(part, position, argument)">\
  % if isinstance(argument, str):
        ${TRY}(${p}_pass(kernel, ${position}, &lane->buffers[${place[argument]}]));
  % elif isinstance(argument, plan_types.ImagePlan):
${copy_image(part, argument, stores=False)}\
        ${TRY}(clSetKernelArg(kernel, ${position}, sizeof(cl_mem), &lane->images[${images.index((argument, part.images[argument]))}]));
  % elif isinstance(argument, plan_types.Choice):
${for_each_option(argument, lambda option: capture(set_argument, part, position, option))}\
  % elif isinstance(argument, plan_types.LocalBytes):
        ${TRY}(clSetKernelArg(kernel, ${position}, ${argument.nbytes}, NULL));
  % elif isinstance(argument, plan_types.SamplerPlan):
        ${TRY}(clSetKernelArg(kernel, ${position}, sizeof(cl_sampler), &state->samplers[${samplers.index(argument)}]));
  % elif argument is None:
        ${TRY}(clSetKernelArg(kernel, ${position}, sizeof(cl_mem), NULL));
  % elif isinstance(argument, plan_types.Formula) and argument.text in plan.scalars:
        ${TRY}(clSetKernelArg(kernel, ${position}, sizeof state->${argument.text}_value, &state->${argument.text}_value));
  % else:
        ${c.computed(f"value{position}", argument, plan.scalars) if isinstance(argument, plan_types.Formula) else c.constant(f"value{position}", argument)};
        ${TRY}(clSetKernelArg(kernel, ${position}, sizeof value${position}, &value${position}));
  % endif
</%def>\
<%def name="copy_image(part, argument, stores)">\
  % if isinstance(argument, plan_types.Choice):
${for_each_option(argument, lambda option: capture(copy_image, part, option, stores))}\
  % elif isinstance(argument, plan_types.ImagePlan) and (argument.stores if stores else argument.loads):
        ${TRY}(${p}_copy_image(state, lane, ${images.index((argument, part.images[argument]))}, &lane->buffers[${place[argument.name]}], ${int(stores)}));
  % endif
</%def>\
<%def name="for_each_option(choice, code_of)">\
  % if code_of(choice.options[0]):
        switch (${c.formula(choice.index, plan.scalars)}) {
    % for number, option in enumerate(choice.options):
        case ${number}:
${indented(code_of(option))}\
            break;
    % endfor
        }
  % endif
</%def>\
% for number, part in enumerate(parts):

static inline cl_int ${p}_launch_${number}(${p}_state *state, ${p}_lane *lane)
{
    (void)state;
  % for at, launch in enumerate(part.launches):
    % if launch.repeat != 1:
    const long long count${at} = ${c.formula(launch.repeat, plan.scalars) if isinstance(launch.repeat, plan_types.Formula) else launch.repeat};
    % endif
    % if isinstance(launch.repeat, plan_types.Formula):
    if (count${at} < 0 || count${at} > ${plan_types.MAX_DIMENSION})
        return CL_INVALID_VALUE;
    % endif
  % endfor
  % for at, launch in enumerate(part.launches):
    ${f"for (long long iteration = 0; iteration < count{at}; iteration++) " if launch.repeat != 1 else ""}{
    % if launch.repeat == 1 and launch.iteration_arguments:
        const long long iteration = 0;
    % endif
        cl_kernel kernel = lane->kernels[${kernels.index(launch.kernel)}];
        const size_t grid[] = {${", ".join(map(str, launch.global_size))}}${f", group[] = {{{', '.join(map(str, launch.local_size))}}}" if launch.local_size else ""};
    % for position, argument in enumerate(launch.args):
${set_argument(part, position, argument)}\
    % endfor
        ${TRY}(clEnqueueNDRangeKernel(lane->queue, kernel, ${len(launch.global_size)}, NULL, grid, ${"group" if launch.local_size else "NULL"}, 0, NULL, NULL));
    % for argument in launch.args:
${copy_image(part, argument, stores=True)}\
    % endfor
    % if launch.repeat != 1 and not launch.kernel.startswith("cltune_"):
        if (iteration % 4096 == 4095)  /* A driver keeps memory for each launch that waits. */
            ${TRY}(clFinish(lane->queue));
    % endif
    }
  % endfor
    return clFlush(lane->queue);
}
% endfor
