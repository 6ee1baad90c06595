## The C side of tuner/hardware, with its patterns and tables. tests/codegen/test_choice.py holds the two equal.
<%!
    import re

    from tuner.codegen import c_text as c
    from tuner.hardware import identity, kinds
    from tuner.hardware.device import KINDS

    def search(pattern, start="", end=""):
        return c.string(f"{'(?i)' if pattern.flags & re.I else ''}{start}({pattern.pattern}){end}")

    def match(pattern):
        return search(pattern, "^")

    def fullmatch(pattern):
        return search(pattern, "^", "$")

    def pairs(table):
        return c.rows(f"{{{c.string(key)}, {c.string(str(value))}}}" for key, value in table.items())
%>\
/* A device's limits, and its kind, vendor, architecture and model under any driver's spelling. */

enum { ${", ".join(f"CLTUNE_{kind}" for kind in KINDS)} };
enum { ${", ".join(f"CLTUNE_{vendor}" for vendor in identity.VENDORS)}, CLTUNE_OTHER_VENDOR };

typedef struct cltune_device {
    long long kind, known_vendor, compute_units, vector_width, max_group_size, max_group_shape[3];
    long long local_memory, constant_memory, global_memory, cache, max_buffer, float64, max_image[2];
    long long capacity[CLTUNE_STRATEGIES]; /* the most bytes for one direction, or 0 */
    cltune_text model, vendor, driver, architecture, chip;
} cltune_device;

static const char *const cltune_vendors[][2] = {
% for name, pattern in identity.VENDORS.items():
    {${c.string(name)}, ${search(pattern)}},
% endfor
};
static const char *const cltune_amd_chips[][2] = {
${pairs(identity.CHIP_OF)}
};
static const char *const cltune_most_pairs[][2] = {
${pairs(identity.MOST_PAIRS)}
};
static const char *const cltune_arm_cores[][2] = {
${pairs(identity.ARM_CORES)}
};
static const char *const cltune_pocl_backends[][2] = {
${pairs(identity.POCL_BACKENDS)}
};
static const char *const cltune_nvidia_generations[][2] = {
${pairs(kinds.NVIDIA_GENERATIONS)}
};

static inline const char *cltune_look_up(const char *const (*table)[2], size_t bytes, const char *key, const char *missing)
{
    for (size_t i = 0; i < bytes / sizeof *table; i++)
        if (cltune_is(table[i][0], key))
            return table[i][1];
    return missing;
}

/* Zero if the device does not answer. */
static inline long long cltune_number(cl_device_id device, cl_device_info name, size_t bytes)
{
    cl_ulong wide = 0;
    cl_uint narrow = 0;
    clGetDeviceInfo(device, name, bytes, bytes == sizeof wide ? (void *)&wide : (void *)&narrow, NULL);
    return (long long)((wide | narrow) < CLTUNE_MOST_BYTES ? wide | narrow : CLTUNE_MOST_BYTES);
}

static inline long long cltune_count(cl_device_id device, cl_device_info name, size_t bytes)
{
    return cltune_min(cltune_max(cltune_number(device, name, bytes), 1), CLTUNE_MOST_COUNT);
}

/* With single spaces between its words. It asks the platform if there is one. */
static inline cltune_text cltune_words(cl_device_id device, cl_platform_id platform, cl_uint name)
{
    char given[1024] = "";
    size_t length = 0;
    if (platform)
        clGetPlatformInfo(platform, name, sizeof given - 1, given, NULL);
    else
        clGetDeviceInfo(device, name, sizeof given - 1, given, NULL);
    for (size_t i = 0; i < sizeof given - 1; i++) {
        const int is_space = (unsigned char)given[i] <= ' ';
        if (!is_space || (length && given[length - 1] != ' '))
            given[length++] = is_space ? ' ' : given[i];
    }
    return cltune_format("%.*s", (int)(length - (length && given[length - 1] == ' ')), given);
}

static inline int cltune_has_extension(cl_device_id device, const char *name)
{
    size_t length = 0;
    clGetDeviceInfo(device, CL_DEVICE_EXTENSIONS, 0, NULL, &length);
    char *all = (char *)calloc(length + 1, 1);
    const int has = all && clGetDeviceInfo(device, CL_DEVICE_EXTENSIONS, length, all, NULL) == CL_SUCCESS && strstr(all, name);
    free(all);
    return has;
}

/* The name without the parts that a driver update changes. */
static inline cltune_text cltune_model_name(const char *given)
{
    cltune_match found;
    cltune_text name = cltune_format("%s", cltune_search(&found, ${search(identity.POCL)}, given) ? found.groups[0].end : given);
    if (cltune_search(&found, ${match(identity.ROCM)}, name.text))
        name = cltune_group(&found, 1);
    if (!cltune_search(&found, ${fullmatch(identity.MESA)}, name.text))
        return name;
    const cltune_text board = cltune_group(&found, 1), parts = cltune_group(&found, 2);
    if (!cltune_search(&found, ${search(identity.MESA_PART)}, parts.text))
        return board;
    const cltune_text part = cltune_group(&found, 1), chip = cltune_lower_case(part.text);
    return cltune_format("%s (%s)", board.text, chip.text);
}

static inline cltune_text cltune_chip_name(const char *name)
{
    const cltune_text lower = cltune_lower_case(name);
    return cltune_format("%s", cltune_look_up(cltune_amd_chips, sizeof cltune_amd_chips, lower.text, lower.text));
}

static inline long long cltune_vendor_number(const char *said)
{
    cltune_match found;
    long long number = 0;
    while (number < CLTUNE_OTHER_VENDOR && !cltune_search(&found, cltune_vendors[number][1], said))
        number++;
    return number;
}

static inline long long cltune_kind(cl_device_id device, int is_nvidia, const char *names)
{
    cltune_match found;
    if (cltune_number(device, CL_DEVICE_TYPE, sizeof(cl_device_type)) & CL_DEVICE_TYPE_CPU)
        return CLTUNE_cpu;
    /* 0x4006 is CL_DEVICE_INTEGRATED_MEMORY_NV, and 0x1035 CL_DEVICE_HOST_UNIFIED_MEMORY. */
    if ((is_nvidia && cltune_number(device, 0x4006, 4)) || cltune_number(device, 0x1035, 4))
        return CLTUNE_apu;
    if (cltune_search(&found, ${search(kinds.INTEGRATED_CHIPS)}, names))
        return CLTUNE_apu;
    if (cltune_search(&found, ${search(kinds.NAMED_CHIPS)}, names))
        return CLTUNE_dgpu;
    return cltune_search(&found, ${search(kinds.INTEGRATED_BOARDS)}, names) ? CLTUNE_apu : CLTUNE_dgpu;
}

static inline cltune_text cltune_architecture(cl_device_id device, int is_nvidia, int is_amd, const char *name, const char *model)
{
    cltune_match found;
    if (is_nvidia) {
        /* CL_DEVICE_COMPUTE_CAPABILITY_MAJOR_NV and _MINOR_NV */
        const int major = (int)cltune_number(device, 0x4000, 4), minor = (int)cltune_number(device, 0x4001, 4);
        const cltune_text coarse = cltune_format("%d", major), exact = cltune_format("%d.%d", major, minor);
        const char *generation = cltune_look_up(cltune_nvidia_generations, sizeof cltune_nvidia_generations, coarse.text, "");
        generation = cltune_look_up(cltune_nvidia_generations, sizeof cltune_nvidia_generations, exact.text, generation);
        return cltune_format("%s%ssm_%d%d", generation, *generation ? " " : "", major, minor);
    }
    if (cltune_search(&found, ${match(kinds.POCL_TARGET)}, name)) {
        const cltune_text target = cltune_group(&found, 1);
        return cltune_format("%s", target.text + 1);
    }
    return is_amd && cltune_search(&found, ${search(kinds.LAST_CHIP)}, model) ? cltune_group(&found, 1) : cltune_format("%s", model);
}

/* Gives the model one text under any driver. That may correct the vendor. */
static inline void cltune_name_model(cltune_device *facts, const char *model)
{
    cltune_match found;
    cltune_text name = cltune_lower_case(model);
    long long units = facts->compute_units;
    const int is_mesa = cltune_search(&found, ${fullmatch(identity.MESA_CHIP)}, name.text);
    const cltune_text part = is_mesa ? cltune_group(&found, found.groups[1].start ? 1 : 2) : name;
    const cltune_text chip = cltune_chip_name(part.text);
    if (cltune_search(&found, ${fullmatch(identity.GFX)}, chip.text)) {
        name = chip;
        if ((cltune_is(chip.text, "gfx902") || cltune_is(chip.text, "gfx90c")) && units > ${identity.RENOIR_SURPLUS}) {
            name = cltune_format("gfx90c");
            units -= ${identity.RENOIR_SURPLUS};
        }
        const char *most = cltune_look_up(cltune_most_pairs, sizeof cltune_most_pairs, name.text, NULL);
        if (strlen(name.text) == strlen("gfx1010") && (is_mesa || (most && units > atoi(most))))
            units = (units + 1) / 2;
        facts->known_vendor = CLTUNE_AMD;
    } else if (facts->kind == CLTUNE_cpu) {
        cltune_search(&found, ${fullmatch(identity.CPU_CORE)}, name.text);
        const cltune_text core = cltune_group(&found, 1);
        const char *known = cltune_look_up(cltune_pocl_backends, sizeof cltune_pocl_backends, core.text, core.text);
        if (facts->known_vendor == CLTUNE_Arm)
            known = cltune_look_up(cltune_arm_cores, sizeof cltune_arm_cores, known, known);
        name = cltune_format("%s", known);
        facts->known_vendor = cltune_starts(name.text, "amd ") ? (long long)CLTUNE_AMD : facts->known_vendor;
    } else if (facts->known_vendor == CLTUNE_NVIDIA) {
        const char *rest = name.text + (cltune_starts(name.text, "nvidia ") ? strlen("nvidia ") : 0);
        name = cltune_format("%s%s", cltune_starts(rest, "tesla") || cltune_starts(rest, "quadro") ? "" : "nvidia ", rest);
    } else if (cltune_search(&found, ${fullmatch(identity.DECORATED)}, name.text)) {
        const cltune_text plain = cltune_group(&found, 1);
        name = cltune_is(plain.text, "intel(r) graphics") ? name : plain;
    }
    if (facts->known_vendor != CLTUNE_OTHER_VENDOR)
        facts->vendor = cltune_format("%s", cltune_vendors[facts->known_vendor][0]);
    /* Rounded as Python does: a half goes to the even number. */
    const long long whole = facts->global_memory >> 30, rest = facts->global_memory - (whole << 30);
    const long long gibibytes = facts->kind == CLTUNE_dgpu ? whole + (rest + whole % 2 > 1 << 29) : 0;
    facts->model = cltune_format("%s|%s|%d|%d|%d", facts->vendor.text, name.text, (int)units, (int)gibibytes, facts->kind == CLTUNE_cpu);
}

/* A text that changes when the driver is updated. */
static inline cltune_text cltune_driver_name(cl_device_id device, cl_platform_id own, const char *platform)
{
    cltune_match found;
    const cltune_text version = cltune_words(device, NULL, CL_DRIVER_VERSION), release = cltune_words(device, own, CL_PLATFORM_VERSION);
    const cltune_text name = cltune_format("%s%s%s", platform, *version.text ? " " : "", version.text);
    cltune_search(&found, ${fullmatch(identity.PLATFORM_BUILD)}, release.text);
    const cltune_text build = cltune_group(&found, 1);
    if (cltune_search(&found, ${match(identity.VERSIONED_PLATFORMS)}, name.text) || strstr(name.text, build.text))
        return name;
    return cltune_format("%s %s", name.text, build.text);
}

static inline void cltune_read_limits(cltune_device *facts, cl_device_id device, const char *platform)
{
    size_t shape[16] = {0};
    clGetDeviceInfo(device, CL_DEVICE_MAX_WORK_ITEM_SIZES, sizeof shape, shape, NULL);
    for (int i = 0; i < 3; i++)
        facts->max_group_shape[i] = (long long)(shape[i] < CLTUNE_MOST_COUNT ? shape[i] : CLTUNE_MOST_COUNT);
    facts->compute_units = cltune_count(device, CL_DEVICE_MAX_COMPUTE_UNITS, 4);
    facts->vector_width = cltune_count(device, CL_DEVICE_NATIVE_VECTOR_WIDTH_FLOAT, 4);
    facts->max_group_size = cltune_count(device, CL_DEVICE_MAX_WORK_GROUP_SIZE, sizeof(size_t));
    facts->local_memory = cltune_number(device, CL_DEVICE_LOCAL_MEM_SIZE, 8);
    facts->constant_memory = cltune_number(device, CL_DEVICE_MAX_CONSTANT_BUFFER_SIZE, 8);
    facts->global_memory = cltune_number(device, CL_DEVICE_GLOBAL_MEM_SIZE, 8);
    facts->cache = cltune_number(device, CL_DEVICE_GLOBAL_MEM_CACHE_SIZE, 8);
    facts->max_buffer = cltune_number(device, CL_DEVICE_MAX_MEM_ALLOC_SIZE, 8);
    if (sizeof(size_t) < 8)
        facts->max_buffer = cltune_min(facts->max_buffer, INT_MAX);
    facts->float64 = cltune_number(device, CL_DEVICE_DOUBLE_FP_CONFIG, 8) != 0;
    if (cltune_number(device, CL_DEVICE_IMAGE_SUPPORT, 4)) {
        facts->max_image[0] = cltune_number(device, CL_DEVICE_IMAGE2D_MAX_HEIGHT, sizeof(size_t));
        facts->max_image[1] = cltune_number(device, CL_DEVICE_IMAGE2D_MAX_WIDTH, sizeof(size_t));
    }
    const long long svm = cltune_number(device, 0x1053 /* CL_DEVICE_SVM_CAPABILITIES */, 8);
    const int is_gpu = (cltune_number(device, CL_DEVICE_TYPE, sizeof(cl_device_type)) & CL_DEVICE_TYPE_GPU) != 0;
    for (int i = 0; i < CLTUNE_STRATEGIES; i++)
        facts->capacity[i] = facts->global_memory;
    facts->capacity[CLTUNE_persistent] = is_gpu && cltune_starts(platform, "AMD Accelerated Parallel Processing") ? 64 << 20 : 0;
    facts->capacity[CLTUNE_svm_coarse] *= svm & 1;
    facts->capacity[CLTUNE_svm_fine] *= svm >> 1 & 1;
    facts->capacity[CLTUNE_svm_system] *= svm >> 2 & 1;
}

static inline cl_int cltune_describe_device(cltune_device *facts, cl_device_id device)
{
    cl_platform_id own;
    cltune_match found;
    memset(facts, 0, sizeof *facts);
    CLTUNE_TRY(clGetDeviceInfo(device, CL_DEVICE_PLATFORM, sizeof own, &own, NULL));
    const int is_nvidia = cltune_has_extension(device, "cl_nv_device_attribute_query");
    const cltune_text platform = cltune_words(device, own, CL_PLATFORM_NAME);
    const cltune_text name = cltune_words(device, NULL, CL_DEVICE_NAME);
    const cltune_text board = cltune_has_extension(device, "cl_amd_device_attribute_query")
                                  ? cltune_words(device, NULL, 0x4038 /* CL_DEVICE_BOARD_NAME_AMD */) : cltune_format("%s", "");
    const cltune_text names = cltune_format("%s | %s", name.text, board.text);
    const cltune_text model = cltune_model_name(*name.text ? name.text : board.text);
    cltune_read_limits(facts, device, platform.text);
    facts->driver = cltune_driver_name(device, own, platform.text);
    facts->vendor = cltune_words(device, NULL, CL_DEVICE_VENDOR);
    facts->known_vendor = cltune_vendor_number(*facts->vendor.text ? facts->vendor.text : names.text);
    facts->kind = cltune_kind(device, is_nvidia, names.text);
    facts->architecture = cltune_architecture(device, is_nvidia, facts->known_vendor == CLTUNE_AMD, name.text, model.text);
    facts->chip = cltune_chip_name(facts->architecture.text);
    cltune_name_model(facts, model.text);
    if (cltune_search(&found, ${search(kinds.EMULATORS)}, name.text))
        facts->kind = CLTUNE_cpu;
    return CL_SUCCESS;
}
