// Kernels as a textbook writes them. These were written once the rewriter was finished.

// The squared distance between each row of a and each row of b.
__kernel void distances(__global const float *a, __global const float *b, __global float *result,
                        const unsigned int n, const unsigned int features)
{
    const size_t i = get_global_id(0), j = get_global_id(1);
    if (i < n && j < n) {
        float sum = 0.0f;
        for (unsigned int f = 0; f < features; f++) {
            const float apart = a[i * features + f] - b[j * features + f];
            sum += apart * apart;
        }
        result[i * n + j] = sum;
    }
}

__kernel void softmax(__global const float *scores, __global float *shares, int rows, int cols)
{
    int row = get_global_id(0);
    if (row >= rows)
        return;
    __global const float *in = scores + row * cols;
    float most = -INFINITY;
    for (int col = 0; col < cols; col++)
        most = fmax(most, in[col]);
    float sum = 0.0f;
    for (int col = 0; col < cols; col++)
        sum += exp(in[col] - most);
    for (int col = 0; col < cols; col++)
        shares[row * cols + col] = exp(in[col] - most) / sum;
}

float normal_below(float x)
{
    float t = 1.0f / (1.0f + 0.2316419f * fabs(x));
    float series = t * (0.31938153f + t * (-0.356563782f + t * (1.781477937f
                 + t * (-1.821255978f + t * 1.330274429f))));
    float tail = 0.39894228f * exp(-0.5f * x * x) * series;
    if (x > 0)
        return 1.0f - tail;
    return tail;
}

// The price of a European call option.
__kernel void black_scholes(__global const float *price, __global const float *strike,
                            __global const float *years, __global float *call,
                            float rate, float volatility, int n)
{
    int i = get_global_id(0);
    if (i >= n)
        return;
    float spread = volatility * sqrt(years[i]);
    float d = (log(price[i] / strike[i]) + rate * years[i]) / spread + 0.5f * spread;
    call[i] = price[i] * normal_below(d)
            - strike[i] * exp(-rate * years[i]) * normal_below(d - spread);
}

#define AT(x, y) ((y) * width + (x))

// One step of the wave equation, of fourth order in space. The new field replaces the oldest.
__kernel void wave_2d(__global const float *now, __global float *before,
                      __global const float *speed, int width, int height)
{
    int x = get_global_id(0), y = get_global_id(1);
    if (x < 2 || y < 2 || x >= width - 2 || y >= height - 2)
        return;
    float near = now[AT(x - 1, y)] + now[AT(x + 1, y)] + now[AT(x, y - 1)] + now[AT(x, y + 1)];
    float far = now[AT(x - 2, y)] + now[AT(x + 2, y)] + now[AT(x, y - 2)] + now[AT(x, y + 2)];
    float laplacian = 4.0f / 3.0f * near - far / 12.0f - 5.0f * now[AT(x, y)];
    before[AT(x, y)] = 2.0f * now[AT(x, y)] - before[AT(x, y)] + speed[AT(x, y)] * laplacian;
}

__kernel void dilate(__global const uchar *image, __global uchar *result, int width, int height)
{
    int x = get_global_id(0), y = get_global_id(1);
    if (x >= width || y >= height)
        return;
    uchar most = 0;
    for (int dy = -2; dy <= 2; dy++)
        for (int dx = -2; dx <= 2; dx++) {
            int nx = x + dx, ny = y + dy;
            if (nx >= 0 && nx < width && ny >= 0 && ny < height)
                most = max(most, image[AT(nx, ny)]);
        }
    result[AT(x, y)] = most;
}

__kernel void transpose_tiled(__global const float *from, __global float *to, int width, int height)
{
    __local float tile[16][17];
    int x = get_global_id(0), y = get_global_id(1);
    int own_x = get_local_id(0), own_y = get_local_id(1);
    if (x < width && y < height)
        tile[own_y][own_x] = from[y * width + x];
    barrier(CLK_LOCAL_MEM_FENCE);
    x = get_group_id(1) * 16 + own_x;
    y = get_group_id(0) * 16 + own_y;
    if (x < height && y < width)
        to[y * height + x] = tile[own_x][own_y];
}

// The signal has taps - 1 more samples than the result.
__kernel void fir_filter(__global const float *signal, __global const float *weights,
                         __global float *result, int n, int taps)
{
    int i = get_global_id(0);
    if (i < n) {
        result[i] = 0.0f;
        for (int tap = 0; tap < taps; tap++)
            result[i] += weights[tap] * signal[i + tap];
    }
}

__kernel void column_variances(__global const float *data, __global float *variances,
                               int rows, int cols)
{
    int col = get_global_id(0), row;
    float mean = 0.0f, sum = 0.0f;
    if (col < cols) {
        for (row = 0; row < rows; row++)
            mean += data[row * cols + col];
        mean /= rows;
        for (row = 0; row < rows; row++)
            sum += (data[row * cols + col] - mean) * (data[row * cols + col] - mean);
        variances[col] = sum / (rows - 1);
    }
}
