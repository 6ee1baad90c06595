/* Reads a device's limits and names, and tells how close a stored device is to it. */

#include <stdarg.h>
#include <stdio.h>

typedef struct {
    char text[512];
} cltune_text;

typedef struct cltune_device {
    long long kind, known_vendor, compute_capability, compute_units, vector_width, max_group_size, max_group_shape[3];
    long long local_memory, constant_memory, global_memory, cache, max_buffer, float64, max_image[2];
    long long capacity[CLTUNE_STRATEGIES]; /* the most bytes for one direction, or 0 */
    cltune_text names;                     /* of the device, its board and its chip, in lower case */
    cltune_text vendor, driver, driver_and_build;
} cltune_device;

/* Two memory strategies, and a number of chunks. Each is -1 if it is not stated. */
typedef struct {
    int memory_in, memory_out, chunks;
} cltune_host;

typedef struct {
    const char *label, *vendor, *driver;
    const char *model_names, *chip_names; /* as drivers spell them, with a line for each */
    int kind, compute_units, reported_units; /* Some drivers count them in their own way. */
    int counts_pairs;                     /* From RDNA on, AMD's drivers count pairs of units. */
    int gibibytes;                        /* 0 if it shares the host's memory */
    int vector_width;                     /* 0 if its results suit any width */
    int needs_same_chip, has_versioned_driver;
    cltune_host latest; /* the strategies that won its latest search of any space */
} cltune_stored_device;

enum { CLTUNE_SAME_DEVICE, CLTUNE_OTHER_DRIVER, CLTUNE_SAME_CHIP, CLTUNE_SAME_VENDOR, CLTUNE_SAME_KIND, CLTUNE_OTHER_KIND, CLTUNE_UNRELATED };

#ifdef __GNUC__
__attribute__((unused))
#endif
static cltune_text cltune_format(const char *format, ...)
{
    cltune_text result;
    va_list values;
    va_start(values, format);
    vsnprintf(result.text, sizeof result.text, format, values);
    va_end(values);
    return result;
}

static inline int cltune_is(const char *a, const char *b) { return strcmp(a, b) == 0; }
static inline int cltune_starts(const char *text, const char *start) { return strncmp(text, start, strlen(start)) == 0; }

static inline cltune_text cltune_lower_case(cltune_text text)
{
    for (char *c = text.text; *c; c++)
        if (*c >= 'A' && *c <= 'Z')
            *c = (char)(*c - 'A' + 'a');
    return text;
}

/* Whether a word of `text` starts with a line of `names`. With `is_whole`, only punctuation may follow. */
static inline int cltune_mentions(const char *text, const char *names, int is_whole)
{
    for (const char *name = names; *name; name += strcspn(name, "\n") + 1) {
        const size_t length = strcspn(name, "\n");
        for (const char *at = text; *at; at++) {
            if ((at > text && !strchr(" -(", at[-1])) || strncmp(at, name, length) != 0)
                continue;
            const char *after = at[length] == ' ' ? at + length + 1 : at + length;
            /* "skylake" and "skylake-avx512" are different chips. */
            const int ends = !*after || (strchr("-:+,()[|", *after) && strncmp(after, "-avx", 4) != 0);
            if (!is_whole || ends)
                return 1;
        }
    }
    return 0;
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

static inline void cltune_read_vendor(cltune_device *facts, cl_device_id device)
{
    static const char *const vendors[][2] = {CLTUNE_VENDORS};
    facts->vendor = cltune_words(device, NULL, CL_DEVICE_VENDOR);
    /* Intel's runtime names itself as the vendor of AMD's processors too. */
    const int names_tell = !*facts->vendor.text || cltune_starts(facts->names.text, "amd ");
    const cltune_text said = names_tell ? facts->names : cltune_lower_case(facts->vendor);
    while (facts->known_vendor < CLTUNE_OTHER_VENDOR && !cltune_mentions(said.text, vendors[facts->known_vendor][1], 0))
        facts->known_vendor++;
    if (facts->known_vendor < CLTUNE_OTHER_VENDOR)
        facts->vendor = cltune_format("%s", vendors[facts->known_vendor][0]);
}

/* Some drivers tell their build only in the platform's version, after "OpenCL 3.0". */
static inline void cltune_read_driver(cltune_device *facts, cl_device_id device, cl_platform_id platform)
{
    const cltune_text name = cltune_words(device, platform, CL_PLATFORM_NAME);
    const cltune_text version = cltune_words(device, NULL, CL_DRIVER_VERSION);
    const cltune_text release = cltune_words(device, platform, CL_PLATFORM_VERSION);
    const char *build = release.text;
    if (cltune_starts(build, "OpenCL "))
        build += strspn(build + strlen("OpenCL "), "0123456789.") + strlen("OpenCL ");
    build += strspn(build, " ");
    facts->driver = cltune_format("%s%s%s", name.text, *version.text ? " " : "", version.text);
    facts->driver_and_build = strstr(facts->driver.text, build) ? facts->driver : cltune_format("%s %s", facts->driver.text, build);
}

static inline long long cltune_kind(const cltune_device *facts, cl_device_id device, int is_nvidia)
{
    const int is_cpu = (cltune_number(device, CL_DEVICE_TYPE, sizeof(cl_device_type)) & CL_DEVICE_TYPE_CPU) != 0;
    if (is_cpu || cltune_mentions(facts->names.text, CLTUNE_EMULATORS, 0))
        return CLTUNE_cpu;
    /* 0x4006 is CL_DEVICE_INTEGRATED_MEMORY_NV, and 0x1035 CL_DEVICE_HOST_UNIFIED_MEMORY. */
    if ((is_nvidia && cltune_number(device, 0x4006, 4)) || cltune_number(device, 0x1035, 4))
        return CLTUNE_apu;
    return cltune_mentions(facts->names.text, CLTUNE_INTEGRATED_CHIPS, 0) ? CLTUNE_apu : CLTUNE_dgpu;
}

static inline cl_int cltune_describe_device(cltune_device *facts, cl_device_id device)
{
    cl_platform_id platform;
    cltune_text more = {""};
    memset(facts, 0, sizeof *facts);
    CLTUNE_TRY(clGetDeviceInfo(device, CL_DEVICE_PLATFORM, sizeof platform, &platform, NULL));
    const int is_nvidia = cltune_has_extension(device, "cl_nv_device_attribute_query");
    if (is_nvidia) { /* CL_DEVICE_COMPUTE_CAPABILITY_MAJOR_NV and _MINOR_NV */
        facts->compute_capability = cltune_min(10 * cltune_number(device, 0x4000, 4) + cltune_number(device, 0x4001, 4), CLTUNE_MOST_COUNT);
        more = cltune_format("sm_%d", (int)facts->compute_capability);
    }
    if (cltune_has_extension(device, "cl_amd_device_attribute_query"))
        more = cltune_words(device, NULL, 0x4038 /* CL_DEVICE_BOARD_NAME_AMD */);
    const cltune_text name = cltune_words(device, NULL, CL_DEVICE_NAME);
    facts->names = cltune_lower_case(cltune_format("%s | %s", name.text, more.text));
    cltune_read_driver(facts, device, platform);
    cltune_read_limits(facts, device, facts->driver.text);
    cltune_read_vendor(facts, device);
    facts->kind = cltune_kind(facts, device, is_nvidia);
    return CL_SUCCESS;
}

static inline int cltune_is_same_model(const cltune_device *device, const cltune_stored_device *stored)
{
    const long long memory_apart = llabs(device->global_memory - ((long long)stored->gibibytes << 30));
    const int is_mesa = strstr(device->names.text, "drm ") != NULL;
    const long long units = is_mesa && stored->counts_pairs ? (device->compute_units + 1) / 2 : device->compute_units;
    return (units == stored->compute_units || device->compute_units == stored->reported_units)
           && (!stored->gibibytes || memory_apart <= 1 << 29) && cltune_is(device->vendor.text, stored->vendor)
           && cltune_mentions(device->names.text, stored->model_names, 1);
}

static inline int cltune_relation(const cltune_device *device, const cltune_stored_device *stored)
{
    const int is_same_chip = cltune_mentions(device->names.text, stored->chip_names, 1);
    if (cltune_is_same_model(device, stored)) {
        if (!cltune_is(stored->driver, stored->has_versioned_driver ? device->driver.text : device->driver_and_build.text))
            return CLTUNE_OTHER_DRIVER;
        /* Virtual CPUs of different generations share one name. */
        if (is_same_chip || !stored->needs_same_chip)
            return CLTUNE_SAME_DEVICE;
    } else if (stored->kind != device->kind) {
        /* An APU's GPU is like a discrete one, except for its memory. */
        return device->kind == CLTUNE_apu && stored->kind == CLTUNE_dgpu ? CLTUNE_OTHER_KIND : CLTUNE_UNRELATED;
    }
    if (is_same_chip)
        return CLTUNE_SAME_CHIP;
    return cltune_is(stored->vendor, device->vendor.text) ? CLTUNE_SAME_VENDOR : CLTUNE_SAME_KIND;
}
