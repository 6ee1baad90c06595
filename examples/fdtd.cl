// Maxwell's equations in two dimensions (TMz), on a Yee grid between metal walls.
// One time step is update_h, update_e and add_source, in that order.

__kernel void update_h(__global float *hx, __global float *hy, __global const float *ez,
                       int height, int width, float courant)
{
    const int x = get_global_id(0), y = get_global_id(1);
    if (x >= width - 1 || y >= height - 1)
        return;
    const int i = y * width + x;
    hx[i] -= courant * (ez[i + width] - ez[i]);
    hy[i] += courant * (ez[i + 1] - ez[i]);
}

__kernel void update_e(__global float *ez, __global const float *hx, __global const float *hy,
                       int height, int width, float courant)
{
    const int x = get_global_id(0), y = get_global_id(1);
    if (x < 1 || y < 1 || x >= width - 1 || y >= height - 1)
        return;
    const int i = y * width + x;
    ez[i] += courant * (hy[i] - hy[i - 1] - hx[i] + hx[i - width]);
}

// A pulse from an antenna along the middle column.
__kernel void add_source(__global float *ez, int height, int width, int iteration)
{
    const int y = get_global_id(0);
    if (y < height / 4 || y >= height - height / 4)
        return;
    const float t = (iteration - 40) / 12.0f;
    ez[y * width + width / 2] += t * exp(-t * t);
}
