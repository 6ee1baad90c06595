"""Sharpens an RGBA picture that is read through a sampler, and written as an image."""

import numpy as np

import tuner

SOURCE = """
__kernel void sharpen(__read_only image2d_t picture, __write_only image2d_t sharp,
                      sampler_t edges, float amount)
{
    const int x = get_global_id(0), top = get_global_id(1) * ROWS;
    for (int y = top; y < top + ROWS; y++) {
        if (x >= get_image_width(sharp) || y >= get_image_height(sharp))
            return;
        #define AT(dx, dy) read_imagef(picture, edges, (int2)(x + dx, y + dy))
        const float4 own = AT(0, 0), around = AT(-1, 0) + AT(1, 0) + AT(0, -1) + AT(0, 1);
        write_imagef(sharp, (int2)(x, y), own + amount * (own - around / 4));
    }
}
"""


def sharpened(picture: np.ndarray, amount: float) -> np.ndarray:
    p = np.pad(picture.astype(float), [(1, 1), (1, 1), (0, 0)], mode="edge")
    around = p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:]
    return (picture + amount * (picture - around / 4)).clip(0, 255)


rng = np.random.default_rng(0)
picture = rng.integers(256, size=(240, 320, 4), dtype=np.uint8)

space = tuner.define(
    source=SOURCE,
    kernel="sharpen",
    args=[
        tuner.Image(tuner.In(picture, ["height", "width", 4]), normalized=True),
        tuner.Image(tuner.Out(picture, ["height", "width", 4]), normalized=True),
        tuner.Sampler("clamp_to_edge"),
        tuner.Scalar("amount", np.float32(0.7)),
    ],
    params={"WG_X": [16, 64], "WG_Y": [1, 4], "ROWS": [1, 4]},
    global_size="width, ceil_div(height, ROWS)",
    local_size="WG_X, WG_Y",
    reference=sharpened,
    # OpenCL lets a device round a normalized pixel by up to 0.6 of a level.
    atol=0.61,
)

if __name__ == "__main__":
    print(tuner.search(space, trials=6))
    picture = rng.integers(256, size=(101, 517, 4), dtype=np.uint8)
    with tuner.load(space).stream((101, 517)) as stream:
        for amount in (0.3, 2):
            with stream.write() as frame:
                frame[...] = picture
            with stream.read(amount=amount) as sharp:
                np.testing.assert_allclose(sharp, sharpened(picture, amount), atol=0.61)
                print(f"amount {amount}: the contrast grew {sharp.std() / picture.std():.2f} times")
