## The C side of each memory strategy in tuner/opencl/memory.py. A def gives the bodies of three
## functions of a `buffer`: create, send (before the launch) and fetch (after it).

<%def name="device_buffer(flags='')">\
    buffer->memory = clCreateBuffer(context, access${flags}, bytes, NULL, &error);
    return error;
</%def>

<%def name="send_mapped()">\
    if (is_input) {
        void *mapped = clEnqueueMapBuffer(queue, buffer->memory, CL_TRUE, CL_MAP_WRITE_INVALIDATE_REGION,
                                          0, bytes, 0, NULL, NULL, &error);
        ${TRY}(error);
        memcpy(mapped, array, bytes);
        error = clEnqueueUnmapMemObject(queue, buffer->memory, mapped, 0, NULL, NULL);
    }
    return error;
</%def>

<%def name="fetch_mapped(memory='buffer->memory', copies='')">\
    void *mapped = clEnqueueMapBuffer(queue, ${memory}, CL_TRUE, CL_MAP_READ, offset, bytes,
                                      0, NULL, NULL, &error);
    ${TRY}(error);
    ${copies}memcpy(array, mapped, bytes);
    return clEnqueueUnmapMemObject(queue, ${memory}, mapped, 0, NULL, NULL);
</%def>

<%def name="page_aligned()">\
    buffer->allocation = malloc(bytes + 2 * 4096);
    if (!buffer->allocation)
        return CL_OUT_OF_HOST_MEMORY;
    buffer->host = (char *)buffer->allocation + (4096 - (uintptr_t)buffer->allocation % 4096);
</%def>

<%def name="copy(part)">\
% if part == "create":
${device_buffer()}\
% elif part == "send":
    if (is_input)
        error = clEnqueueWriteBuffer(queue, buffer->memory, CL_FALSE, 0, bytes, array, 0, NULL, NULL);
    return error;
% else:
    error = clEnqueueReadBuffer(queue, buffer->memory, CL_TRUE, offset, bytes, array, 0, NULL, NULL);
    return error;
% endif
</%def>

<%def name="map(part, flags='')">\
% if part == "create":
${device_buffer(flags)}\
% elif part == "send":
${send_mapped()}\
% else:
${fetch_mapped()}\
% endif
</%def>

<%def name="alloc_host(part)">${map(part, " | CL_MEM_ALLOC_HOST_PTR")}</%def>

<%def name="persistent(part)">${map(part, " | (1 << 6) /* CL_MEM_USE_PERSISTENT_MEM_AMD */")}</%def>

<%def name="pinned(part)">\
% if part == "create":
    buffer->locked = clCreateBuffer(context, CL_MEM_READ_WRITE | CL_MEM_ALLOC_HOST_PTR, bytes, NULL, &error);
    ${TRY}(error);
    buffer->host = clEnqueueMapBuffer(queue, buffer->locked, CL_TRUE, CL_MAP_READ | CL_MAP_WRITE,
                                      0, bytes, 0, NULL, NULL, &error);
    ${TRY}(error);
${device_buffer()}\
% elif part == "send":
    if (is_input) {
        memcpy(buffer->host, array, bytes);
        error = clEnqueueWriteBuffer(queue, buffer->memory, CL_FALSE, 0, bytes, buffer->host, 0, NULL, NULL);
    }
    return error;
% else:
    error = clEnqueueReadBuffer(queue, buffer->memory, CL_TRUE, offset, bytes, buffer->host, 0, NULL, NULL);
    if (error == CL_SUCCESS)
        memcpy(array, buffer->host, bytes);
    return error;
% endif
</%def>

<%def name="use_host(part)">\
% if part == "create":
    /* For arrays that cannot be wrapped. Intel's GPUs need a length that is a multiple of 64. */
${page_aligned()}\
    buffer->access = access;
    buffer->memory = clCreateBuffer(context, access | CL_MEM_USE_HOST_PTR, (bytes + 63) / 64 * 64,
                                    buffer->host, &error);
    return error;
% elif part == "send":
    if (may_wrap && (uintptr_t)array % ${alignment} == 0) {
        /* Anew for each call: the host may not touch memory that a live buffer owns. */
        buffer->wrapped = clCreateBuffer(context, buffer->access | CL_MEM_USE_HOST_PTR, bytes, array, &error);
        return error;
    }
${send_mapped()}\
% else:
    /* A wrapped array is current only after a map. */
    cl_mem memory = buffer->wrapped ? buffer->wrapped : buffer->memory;
${fetch_mapped("memory", "if (!buffer->wrapped)\n        ")}\
% endif
</%def>

<%def name="svm_coarse(part, flags='')">\
% if part == "create":
    buffer->pointer = buffer->shared = clSVMAlloc(context, access${flags}, bytes, 0);
    error = buffer->shared ? CL_SUCCESS : CL_MEM_OBJECT_ALLOCATION_FAILURE;
    return error;
% elif part == "send":
    if (is_input) {
        ${TRY}(clEnqueueSVMMap(queue, CL_TRUE, CL_MAP_WRITE_INVALIDATE_REGION, buffer->shared, bytes, 0, NULL, NULL));
        memcpy(buffer->shared, array, bytes);
        error = clEnqueueSVMUnmap(queue, buffer->shared, 0, NULL, NULL);
    }
    return error;
% else:
    ${TRY}(clEnqueueSVMMap(queue, CL_TRUE, CL_MAP_READ, buffer->shared, offset + bytes, 0, NULL, NULL));
    memcpy(array, (char *)buffer->shared + offset, bytes);
    error = clEnqueueSVMUnmap(queue, buffer->shared, 0, NULL, NULL);
    return error;
% endif
</%def>

<%def name="svm_fine(part)">\
% if part == "create":
${svm_coarse(part, " | CL_MEM_SVM_FINE_GRAIN_BUFFER")}\
% elif part == "send":
    if (is_input)
        memcpy(buffer->pointer, array, bytes);
    return error;
% else:
    error = clFinish(queue);
    if (error == CL_SUCCESS && buffer->pointer != array)
        memcpy(array, (char *)buffer->pointer + offset, bytes);
    return error;
% endif
</%def>

<%def name="svm_system(part)">\
% if part == "create":
${page_aligned()}\
    return error;
% elif part == "send":
    buffer->pointer = may_wrap && (uintptr_t)array % ${alignment} == 0 ? array : buffer->host;
    if (is_input && buffer->pointer != array)
        memcpy(buffer->pointer, array, bytes);
    return error;
% else:
${svm_fine(part)}\
% endif
</%def>
