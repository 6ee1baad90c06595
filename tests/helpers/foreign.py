"""Small files as other tuners write them."""

import json

# The fourth fails to compile, and the fifth to run.
CONFIGS = [{"Block": block, "tile": tile} for block in (16, 32, 64) for tile in (1, 2)]
TIMES = [3.0, 1.5, 0.75, "compile", "runtime", 2.0]
WORDS = {"compile": "CompilationFailedConfig", "runtime": "RuntimeFailedConfig"}


def kernel_tuner(device="GTX 1080", key="time", closed=True):
    header = {
        "device_name": device,
        "kernel_name": "stencil",
        "problem_size": [512, 256],
        "tune_params_keys": list(CONFIGS[0]),
        "cache": {},
    }
    lines = []
    for config, time in zip(CONFIGS, TIMES, strict=True):
        outcome = {key: WORDS[time]} if time in WORDS else {"time": time, "times": [time] * 3}
        entry = {**config, **outcome, "GFLOP/s": float("nan")}
        lines.append(f'\n"{config["Block"]},{config["tile"]}": {json.dumps(entry)},')
    text = json.dumps(header, indent="")[:-3] + "".join(lines)
    return text[:-1] + "}\n}" if closed else text


def t4(unit="miliseconds", scale=1):
    results = [
        {
            "configuration": config,
            "times": {},
            "invalidity": time if time in WORDS else "correct",
            "correctness": 1,
            "measurements": [
                {"name": "time", "value": 0.001 if time in WORDS else time * scale, "unit": ""}
            ],
        }
        for config, time in zip(CONFIGS, TIMES, strict=True)
    ]
    return json.dumps({"results": results, "metadata": {"timeunit": unit}}, indent=1)


def ktt(kernels=("stencil",) * 6, statuses=("CompilationFailed", "ComputationFailed")):
    words = dict(zip(WORDS, statuses, strict=True))
    results = [
        {
            "ComputationResults": [{"Duration": 1.0, "Overhead": 5000.0}],
            "Configuration": [{"Name": name, "Value": value} for name, value in config.items()],
            "KernelName": kernel,
            "Status": words.get(time, "Ok"),
            "TotalDuration": 1.0 if time in WORDS else time * 1000,
            "TotalOverhead": 5000.0,
        }
        for kernel, config, time in zip(kernels, CONFIGS, TIMES, strict=True)
    ]
    metadata = {"ComputeApi": "OpenCL", "Device": "GTX 1080", "TimeUnit": "Microseconds"}
    return json.dumps({"Metadata": metadata, "Results": results}, indent=2)


def tune_kernel_results():
    """`json.dump` writes Kernel Tuner's errors as empty strings."""
    return [
        {
            **config,
            **({"__error__": ""} if time in WORDS else {"time": time, "times": [time] * 2}),
            **{"compile_time": 812.25, "verification_time": 0, "benchmark_time": 9.5},
            **({} if time in WORDS else {"registers": 32, "score": 7 / time}),
            "timestamp": "2026-01-02 03:04:05+00:00",
        }
        for config, time in zip(CONFIGS, TIMES, strict=True)
    ]


def tune_kernel():
    return json.dumps(tune_kernel_results())


def clblast(kernels=("Fast",) * 6, **header):
    results = [
        {
            "kernel": kernel,
            "time": {"compile": 0.0, "runtime": 3.4e38}.get(time, time),
            "parameters": c,
        }
        for kernel, c, time in zip(kernels, CONFIGS, TIMES, strict=True)
    ]
    header = header or {
        "kernel_family": "stencil",
        "precision": "64",
        "arg_m": "512",
        "arg_alpha": "2.00",
        "clblast_device_architecture": "SM6.1",
        "device": "GTX 1080",
        "device_vendor": "NVIDIA Corporation",
    }
    return json.dumps({**header, "results": results})


def table(times=TIMES):
    rows = (
        f"{config['Block']},{config['tile']},{WORDS.get(time, time)}\n"
        for config, time in zip(CONFIGS, times, strict=False)
    )
    return "block,tile,time_ms\n" + "".join(rows)


def saved(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name
