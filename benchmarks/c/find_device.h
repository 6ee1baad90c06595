/* Finds a device by its name and its driver's version. Its position would not do: pyopencl has a
 * loader of its own, which may list the platforms in another order than the system's. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static cl_device_id find_device(const char *name, const char *version)
{
    cl_platform_id platforms[16];
    cl_uint platform_count = 0;
    clGetPlatformIDs(16, platforms, &platform_count);
    for (cl_uint i = 0; i < platform_count && i < 16; i++) {
        cl_device_id devices[16];
        cl_uint count = 0;
        clGetDeviceIDs(platforms[i], CL_DEVICE_TYPE_ALL, 16, devices, &count);
        for (cl_uint j = 0; j < count && j < 16; j++) {
            char own[2][256] = {"", ""};
            clGetDeviceInfo(devices[j], CL_DEVICE_NAME, sizeof own[0], own[0], NULL);
            clGetDeviceInfo(devices[j], CL_DRIVER_VERSION, sizeof own[1], own[1], NULL);
            if (strstr(own[0], name) && strstr(own[1], version))
                return devices[j];
        }
    }
    fprintf(stderr, "There is no device %s with the driver %s.\n", name, version);
    exit(1);
}
