/* The two ways in. A loader that knows layers finds this one by OPENCL_LAYERS. Any other loader,
 * such as that of NVIDIA's CUDA toolkit, takes it for a driver by OCL_ICD_FILENAMES. The layer then
 * offers no device, and puts its functions into the dispatch tables of the real drivers.
 */

#include "layer.h"

#include <dirent.h>
#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#define EXPORTED __attribute__((visibility("default")))

enum { MOST_DRIVERS = 16, MOST_PLATFORMS = 16 };

const char *recording, *winners;
bool is_verbose;
static void *hooks[ENTRIES_3_0], *no_hooks[ENTRIES_3_0];
static void **_Atomic next_layer;
static struct {
    void **table, *original[ENTRIES_3_0];
} drivers[MOST_DRIVERS];
static atomic_int driver_count;

void **table_below(const void *object)
{
    if (next_layer)
        return next_layer;
    /* Each OpenCL object starts with the address of its driver's table. */
    void **own = *(void **const *)object;
    for (int at = 0; at < driver_count; at++)
        if (drivers[at].table == own)
            return drivers[at].original;
    return own;
}

static char *folder_beside_the_layer(const char *name)
{
    Dl_info self;
    char *path = dladdr(hooks, &self) ? realpath(self.dli_fname, NULL) : NULL;
    if (!path)
        return NULL;
    *strrchr(path, '/') = 0;
    char *folder = text_of("%s/%s", path, name);
    free(path);
    return folder;
}

static void start_once(void)
{
    is_verbose = getenv("CLTUNE_VERBOSE");
    const char *given = getenv("CLTUNE_WINNERS");
    char *folder = given ? text_of("%s", given) : folder_beside_the_layer("winners");
    if (folder && access(folder, X_OK) == 0)
        winners = folder;
    else
        free(folder);
    if ((given = getenv("CLTUNE_RECORDING"))) {
        recording = folder = text_of("%s", given);
        if (!open_table()) {
            recording = NULL;
            free(folder);
        }
    }
    if (!recording && !winners)
        return;
    hook_programs(hooks);
    hook_kernels(hooks);
    hook_memory(hooks);
    if (recording) {
        hook_queues(hooks);
        hook_transfers(hooks);
    }
}

static void start(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_once);
}

/* As a layer */

EXPORTED cl_int clGetLayerInfo(QUERY)
{
    const cl_uint version = CL_LAYER_API_VERSION_100;
    if (what != CL_LAYER_API_VERSION || (answer && room < sizeof version))
        return CL_INVALID_VALUE;
    if (answer)
        memcpy(answer, &version, sizeof version);
    if (length)
        *length = sizeof version;
    return CL_SUCCESS;
}

/* The loader fills in each entry that `ours` leaves empty. */
EXPORTED cl_int clInitLayer(cl_uint entries, void **below, cl_uint *our_entries, void ***ours)
{
    start();
    /* A process can have two loaders, and can list the layer twice. No call may be seen twice. */
    const bool is_in_place = driver_count || below[PLACE_clSetKernelArg] == hooks[PLACE_clSetKernelArg];
    if (!is_in_place)
        next_layer = below;
    *ours = is_in_place ? no_hooks : hooks;
    *our_entries = entries < ENTRIES_3_0 ? entries : ENTRIES_3_0;
    return CL_SUCCESS;
}

EXPORTED cl_int clInitLayerWithProperties(cl_uint entries, void **below, cl_uint *our_entries, void ***ours,
                                          const cl_ulong *properties)
{
    (void)properties;
    return clInitLayer(entries, below, our_entries, ours);
}

EXPORTED cl_int clDeinitLayer(void)
{
    return CL_SUCCESS;
}

/* As a driver */

static int entries_of(cl_platform_id platform)
{
    char version[256] = "";
    int major = 0, minor = 0;
    CALL(clGetPlatformInfo, platform, CL_PLATFORM_VERSION, sizeof version - 1, version, NULL);
    sscanf(version, "OpenCL %d.%d", &major, &minor);
    if (major >= 3)
        return ENTRIES_3_0;
    if (major == 2)
        return minor ? ENTRIES_2_1 : ENTRIES_2_0;
    return minor >= 2 ? ENTRIES_1_2 : 0;
}

static void patch_platform(cl_platform_id platform)
{
    void **own = *(void ***)platform;
    if (table_below(platform) != own || driver_count == MOST_DRIVERS)
        return;
    const int entries = entries_of(platform);
    /* A table of constants is in memory that cannot be written. */
    const uintptr_t page = (uintptr_t)own & -(uintptr_t)sysconf(_SC_PAGESIZE);
    if (!entries || mprotect((void *)page, (uintptr_t)(own + entries) - page, PROT_READ | PROT_WRITE))
        return;
    drivers[driver_count].table = own;
    memcpy(drivers[driver_count].original, own, entries * sizeof *own);
    driver_count++;
    for (int at = 0; at < entries; at++)
        if (hooks[at] && own[at])
            own[at] = hooks[at];
}

static cl_int list_no_platforms(cl_uint room, cl_platform_id *platforms, cl_uint *count);

static void patch_library(const char *name)
{
    /* The library stays loaded, because the loader is about to use it. */
    void *library = dlopen(name, RTLD_NOW);
    void *(*find)(const char *) = library ? dlsym(library, "clGetExtensionFunctionAddress") : NULL;
    cl_int (*list)(cl_uint, cl_platform_id *, cl_uint *) = find ? find("clIcdGetPlatformIDsKHR") : NULL;
    cl_platform_id platforms[MOST_PLATFORMS];
    cl_uint count = 0;
    if (!list || list == list_no_platforms || list(0, NULL, &count) || count > MOST_PLATFORMS)
        return;
    if (count && list(count, platforms, NULL) == CL_SUCCESS)
        for (cl_uint at = 0; at < count; at++)
            patch_platform(platforms[at]);
}

/* NVIDIA's loader replaces each colon in this variable with a zero. This puts the colons back, up to
 * the layer's own entry, which is the last. So child processes get the whole list too.
 */
static const char *mended_filenames(void)
{
    char *listed = getenv("OCL_ICD_FILENAMES");
    while (listed && !strstr(listed, "libcltune.so")) {
        char *end = listed + strlen(listed);
        if (!end[1] || strchr(end + 1, '='))
            break;
        *end = ':';
    }
    return listed ?: "";
}

static void patch_drivers(void)
{
    start();
    char *listed = text_of("%s", mended_filenames()), *rest = listed;
    for (char *name; (name = strsep(&rest, ":"));)
        if (*name)
            patch_library(name);
    free(listed);

    const char *vendors = getenv("OCL_ICD_VENDORS") ?: "/etc/OpenCL/vendors";
    DIR *folder = opendir(vendors);
    for (struct dirent *entry; folder && (entry = readdir(folder));) {
        const char *suffix = strrchr(entry->d_name, '.');
        char *path = text_of("%s/%s", vendors, entry->d_name);
        char *name = suffix && !strcmp(suffix, ".icd") ? read_file(path) : NULL;
        if (name) {
            name[strcspn(name, "\r\n")] = 0;
            patch_library(name);
        }
        free(name);
        free(path);
    }
    if (folder)
        closedir(folder);
}

enum { NOT_THE_LOADER, KNOWS_LAYERS, KNOWS_NO_LAYERS };

/* No function tells whether a loader knows layers. But if it does, it has their variable's name. */
static int examine_library(struct dl_phdr_info *library, size_t size, void *caller)
{
    static const char name[] = "OPENCL_LAYERS";
    bool is_the_loader = false, has_name = false;
    (void)size;
    for (int at = 0; at < library->dlpi_phnum; at++) {
        const ElfW(Phdr) *part = &library->dlpi_phdr[at];
        const uintptr_t offset = (uintptr_t)caller - (library->dlpi_addr + part->p_vaddr);
        is_the_loader |= part->p_type == PT_LOAD && offset < part->p_memsz;
    }
    for (int at = 0; is_the_loader && at < library->dlpi_phnum; at++) {
        const ElfW(Phdr) *part = &library->dlpi_phdr[at];
        if (part->p_type == PT_LOAD && (part->p_flags & PF_R) && !(part->p_flags & PF_W))
            has_name |= !!memmem((char *)library->dlpi_addr + part->p_vaddr, part->p_filesz, name, sizeof name);
    }
    if (!is_the_loader)
        return NOT_THE_LOADER;
    return has_name ? KNOWS_LAYERS : KNOWS_NO_LAYERS;
}

static cl_int list_no_platforms(cl_uint room, cl_platform_id *platforms, cl_uint *count)
{
    static atomic_flag has_begun = ATOMIC_FLAG_INIT;
    const bool is_needed = dl_iterate_phdr(examine_library, __builtin_return_address(0)) == KNOWS_NO_LAYERS;
    (void)room, (void)platforms;
    if (is_needed && !next_layer && !atomic_flag_test_and_set(&has_begun))
        patch_drivers();
    if (count)
        *count = 0;
    return CL_PLATFORM_NOT_FOUND_KHR;
}

EXPORTED void *clGetExtensionFunctionAddress(const char *name)
{
    return strcmp(name, "clIcdGetPlatformIDsKHR") ? NULL : (void *)list_no_platforms;
}
