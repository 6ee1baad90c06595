// Kernels as a textbook writes them. The rewriter was developed on these.

// C = A B, where A is m x k and B is k x n.
__kernel void matmul(__global const float *a, __global const float *b, __global float *c,
                     int m, int n, int k)
{
    int col = get_global_id(0);
    int row = get_global_id(1);
    if (row >= m || col >= n)
        return;
    float sum = 0.0f;
    for (int i = 0; i < k; i++)
        sum += a[row * k + i] * b[i * n + col];  // a row of A times a column of B
    c[row * n + col] = sum;
}

// C = alpha A B + beta C, with the sum kept in C.
__kernel void matmul_in_place(__global float *a, __global float *b, __global float *c,
                              float alpha, float beta, int m, int n, int k)
{
    int col = get_global_id(0);
    int row = get_global_id(1);
    if (row < m && col < n) {
        int i;
        c[row * n + col] *= beta;
        for (i = 0; i < k; i++)
            c[row * n + col] += alpha * a[row * k + i] * b[i * n + col];
    }
}

// The first axis of the grid is the row, as in the formula.
__kernel void matmul_by_rows(__global const float *a, __global const float *b, __global float *c,
                             const int n)
{
    const int i = get_global_id(0), j = get_global_id(1);
    float sum = 0;
    for (int k = 0; k < n; ++k)
        sum += a[i * n + k] * b[k * n + j];
    c[i * n + j] = sum;
}

#define TILE 16

__kernel void matmul_tiled(__global const float *a, __global const float *b, __global float *c,
                           int n)
{
    __local float a_tile[TILE][TILE], b_tile[TILE][TILE];
    int x = get_local_id(0), y = get_local_id(1);
    int col = get_group_id(0) * TILE + x, row = get_group_id(1) * TILE + y;
    float sum = 0.0f;
    for (int start = 0; start < n; start += TILE) {
        a_tile[y][x] = a[row * n + start + x];
        b_tile[y][x] = b[(start + y) * n + col];
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int k = 0; k < TILE; k++)
            sum += a_tile[y][k] * b_tile[k][x];
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    c[row * n + col] = sum;
}

__kernel void row_sums(__global const float *a, __global float *sums, int rows, int cols)
{
    int row = get_global_id(0);
    if (row >= rows)
        return;
    float sum = 0.0f;
    for (int col = 0; col < cols; col++)
        sum += a[row * cols + col];
    sums[row] = sum;
}

__kernel void column_sums(__global const float *a, __global float *sums, int rows, int cols)
{
    int col = get_global_id(0);
    if (col >= cols)
        return;
    float sum = 0.0f;
    for (int row = 0; row < rows; row++)
        sum += a[row * cols + col];
    sums[col] = sum;
}

// y += A x
__kernel void matrix_vector(__global float *a, __global float *x, __global float *y,
                            int rows, int cols)
{
    int i = get_global_id(0);
    if (i < rows) {
        for (int j = 0; j < cols; j++)
            y[i] += a[i * cols + j] * x[j];
    }
}

__kernel void jacobi_2d(__global const float *u, __global float *next, int width, int height)
{
    int x = get_global_id(0), y = get_global_id(1);
    if (x > 0 && x < width - 1 && y > 0 && y < height - 1) {
        int at = y * width + x;
        next[at] = 0.2f * (u[at] + u[at - 1] + u[at + 1] + u[at - width] + u[at + width]);
    }
}

__kernel void heat_3d(__global const float *u, __global float *next, float rate,
                      int nx, int ny, int nz)
{
    int x = get_global_id(0), y = get_global_id(1), z = get_global_id(2);
    if (x >= nx || y >= ny || z >= nz)
        return;
    int at = (z * ny + y) * nx + x;
    if (x == 0 || y == 0 || z == 0 || x == nx - 1 || y == ny - 1 || z == nz - 1) {
        next[at] = u[at];  // the boundary keeps its temperature
        return;
    }
    float around = u[at - 1] + u[at + 1] + u[at - nx] + u[at + nx]
                 + u[at - nx * ny] + u[at + nx * ny];
    next[at] = u[at] + rate * (around - 6.0f * u[at]);
}

// A body's w is its mass.
__kernel void nbody(__global const float4 *bodies, __global float4 *pulls, int n, float softening)
{
    int i = get_global_id(0);
    float4 own = bodies[i];
    float4 pull = (float4)(0.0f);
    for (int j = 0; j < n; j++) {
        float4 other = bodies[j];
        float4 apart = other - own;
        float inverse = rsqrt(dot(apart.xyz, apart.xyz) + softening);
        pull += apart * (other.w * inverse * inverse * inverse);
    }
    pulls[i] = (float4)(pull.xyz, 0.0f);
}

// Each feature of all points is one row.
__kernel void kmeans(__global const float *points, __global const float *centres,
                     __global int *nearest, int n, int clusters, int features)
{
    int point = get_global_id(0);
    if (point >= n)
        return;
    float least = FLT_MAX;
    int best = 0;
    for (int cluster = 0; cluster < clusters; cluster++) {
        float distance = 0.0f;
        for (int f = 0; f < features; f++) {
            float apart = points[f * n + point] - centres[cluster * features + f];
            distance += apart * apart;
        }
        if (distance < least) {
            least = distance;
            best = cluster;
        }
    }
    nearest[point] = best;
}

// y = A x, with A in compressed rows.
__kernel void sparse_product(__global const int *starts, __global const int *columns,
                             __global const float *values, __global const float *x,
                             __global float *y, int rows)
{
    int row = get_global_id(0);
    if (row < rows) {
        float sum = 0.0f;
        for (int at = starts[row]; at < starts[row + 1]; at++)
            sum += values[at] * x[columns[at]];
        y[row] = sum;
    }
}

__kernel void mandelbrot(__global int *counts, int width, int height, int most)
{
    int x = get_global_id(0), y = get_global_id(1);
    if (x >= width || y >= height)
        return;
    float cr = -2.0f + 3.0f * x / width, ci = -1.0f + 2.0f * y / height;
    float zr = 0.0f, zi = 0.0f;
    int count = 0;
    while (count < most && zr * zr + zi * zi <= 4.0f) {
        float next = zr * zr - zi * zi + cr;
        zi = 2.0f * zr * zi + ci;
        zr = next;
        count++;
    }
    counts[y * width + x] = count;
}

__kernel void convolve(__global const float *image, __constant float *weights,
                       __global float *result, int width, int height, int radius)
{
    int x = get_global_id(0), y = get_global_id(1);
    if (x >= width || y >= height)
        return;
    float sum = 0.0f;
    for (int dy = -radius; dy <= radius; dy++) {
        for (int dx = -radius; dx <= radius; dx++) {
            int from_x = clamp(x + dx, 0, width - 1), from_y = clamp(y + dy, 0, height - 1);
            float weight = weights[(dy + radius) * (2 * radius + 1) + dx + radius];
            sum += weight * image[from_y * width + from_x];
        }
    }
    result[y * width + x] = sum;
}

__kernel void sobel(__global const uchar *image, __global uchar *edges, int width, int height)
{
    int x = get_global_id(0), y = get_global_id(1);
    if (x >= width || y >= height)
        return;
    int at = y * width + x;
    if (x == 0 || y == 0 || x == width - 1 || y == height - 1) {
        edges[at] = 0;
        return;
    }
    int across = image[at - width + 1] + 2 * image[at + 1] + image[at + width + 1]
               - image[at - width - 1] - 2 * image[at - 1] - image[at + width - 1];
    int down = image[at + width - 1] + 2 * image[at + width] + image[at + width + 1]
             - image[at - width - 1] - 2 * image[at - width] - image[at - width + 1];
    edges[at] = min(abs(across) + abs(down), 255u);
}

// Each work-group adds up its values in a tree.
__kernel void group_sums(__global const float *values, __global float *sums, __local float *parts,
                         int n)
{
    int i = get_global_id(0), own = get_local_id(0);
    parts[own] = i < n ? values[i] : 0.0f;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int apart = get_local_size(0) / 2; apart > 0; apart /= 2) {
        if (own < apart)
            parts[own] += parts[own + apart];
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    if (own == 0)
        sums[get_group_id(0)] = parts[0];
}
