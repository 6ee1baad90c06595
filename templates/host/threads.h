/* Threads that wait for work. They need no compiler flag. If none can start, the caller works alone. */

#ifdef _WIN32
/* Declared here, because <windows.h> would define macros such as `min` for the whole program. */
#include <process.h>
struct _RTL_SRWLOCK;
struct _RTL_CONDITION_VARIABLE;
#ifdef __cplusplus
extern "C" {
#endif
__declspec(dllimport) void __stdcall AcquireSRWLockExclusive(struct _RTL_SRWLOCK *);
__declspec(dllimport) void __stdcall ReleaseSRWLockExclusive(struct _RTL_SRWLOCK *);
__declspec(dllimport) int __stdcall SleepConditionVariableSRW(struct _RTL_CONDITION_VARIABLE *, struct _RTL_SRWLOCK *,
                                                              unsigned long, unsigned long);
__declspec(dllimport) void __stdcall WakeConditionVariable(struct _RTL_CONDITION_VARIABLE *);
__declspec(dllimport) unsigned long __stdcall WaitForSingleObject(void *, unsigned long);
__declspec(dllimport) int __stdcall CloseHandle(void *);
__declspec(dllimport) unsigned long __stdcall GetActiveProcessorCount(unsigned short);
#ifdef __cplusplus
}
#endif

/* Both kinds of object are one pointer, which starts as zero. */
typedef void *cltune_mutex, *cltune_condition, *cltune_thread;
#define CLTUNE_THREAD_FUNCTION unsigned __stdcall

static inline void cltune_init_mutex(cltune_mutex *mutex) { *mutex = NULL; }
static inline void cltune_free_mutex(cltune_mutex *mutex) { (void)mutex; }
static inline void cltune_init_condition(cltune_condition *condition) { *condition = NULL; }
static inline void cltune_free_condition(cltune_condition *condition) { (void)condition; }
static inline void cltune_lock(cltune_mutex *mutex) { AcquireSRWLockExclusive((struct _RTL_SRWLOCK *)mutex); }
static inline void cltune_unlock(cltune_mutex *mutex) { ReleaseSRWLockExclusive((struct _RTL_SRWLOCK *)mutex); }
static inline int cltune_cores(void) { return (int)GetActiveProcessorCount(0xffff); }

static inline void cltune_wake(cltune_condition *condition)
{
    WakeConditionVariable((struct _RTL_CONDITION_VARIABLE *)condition);
}

static inline void cltune_sleep(cltune_condition *condition, cltune_mutex *mutex)
{
    SleepConditionVariableSRW((struct _RTL_CONDITION_VARIABLE *)condition, (struct _RTL_SRWLOCK *)mutex, 0xffffffff, 0);
}

static inline int cltune_start(cltune_thread *thread, unsigned(__stdcall *function)(void *), void *argument)
{
    *thread = (void *)_beginthreadex(NULL, 0, function, argument, 0, NULL);
    return *thread != NULL;
}

static inline void cltune_join(cltune_thread thread)
{
    WaitForSingleObject(thread, 0xffffffff);
    CloseHandle(thread);
}
#else
#include <pthread.h>
#include <unistd.h>

typedef pthread_mutex_t cltune_mutex;
typedef pthread_cond_t cltune_condition;
typedef pthread_t cltune_thread;
#define CLTUNE_THREAD_FUNCTION void *

static inline void cltune_init_mutex(cltune_mutex *mutex) { pthread_mutex_init(mutex, NULL); }
static inline void cltune_free_mutex(cltune_mutex *mutex) { pthread_mutex_destroy(mutex); }
static inline void cltune_init_condition(cltune_condition *condition) { pthread_cond_init(condition, NULL); }
static inline void cltune_free_condition(cltune_condition *condition) { pthread_cond_destroy(condition); }
static inline void cltune_lock(cltune_mutex *mutex) { pthread_mutex_lock(mutex); }
static inline void cltune_unlock(cltune_mutex *mutex) { pthread_mutex_unlock(mutex); }
static inline void cltune_wake(cltune_condition *condition) { pthread_cond_signal(condition); }
static inline void cltune_sleep(cltune_condition *condition, cltune_mutex *mutex) { pthread_cond_wait(condition, mutex); }

static inline int cltune_cores(void)
{
#ifdef CPU_COUNT
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0)
        return CPU_COUNT(&allowed);
#endif
#ifdef _SC_NPROCESSORS_ONLN
    return (int)sysconf(_SC_NPROCESSORS_ONLN);
#else
    return 4; /* Strict POSIX hides that name on macOS. */
#endif
}

#if defined(__GLIBC__) && __GLIBC__ == 2 && __GLIBC_MINOR__ < 34
/* These two are in a library of their own there. A weak reference lets a program link without it. */
static __typeof__(pthread_create) cltune_weak_create __attribute__((weakref("pthread_create")));
static __typeof__(pthread_join) cltune_weak_join __attribute__((weakref("pthread_join")));

static inline int cltune_start(cltune_thread *thread, void *(*function)(void *), void *argument)
{
    return cltune_weak_create && cltune_weak_create(thread, NULL, function, argument) == 0;
}

static inline void cltune_join(cltune_thread thread) { cltune_weak_join(thread, NULL); }
#else
static inline int cltune_start(cltune_thread *thread, void *(*function)(void *), void *argument)
{
    return pthread_create(thread, NULL, function, argument) == 0;
}

static inline void cltune_join(cltune_thread thread) { pthread_join(thread, NULL); }
#endif
#endif

typedef struct {
    /* A caller holds `turn` until its jobs are done. `mutex` guards the fields below. */
    cltune_mutex turn, mutex;
    cltune_condition has_work, is_done;
    cltune_thread threads[CLTUNE_MOST_THREADS];
    int cores, started, stopping;
    void (*job)(void *argument, int number);
    void *argument;
    int next, count, unfinished;
} cltune_pool;

static inline void cltune_open_pool(cltune_pool *pool)
{
    cltune_init_mutex(&pool->turn);
    cltune_init_mutex(&pool->mutex);
    cltune_init_condition(&pool->has_work);
    cltune_init_condition(&pool->is_done);
    pool->cores = cltune_cores();
}

static inline void cltune_close_pool(cltune_pool *pool)
{
    cltune_lock(&pool->mutex);
    pool->stopping = 1;
    for (int i = 0; i < pool->started; i++)
        cltune_wake(&pool->has_work);
    cltune_unlock(&pool->mutex);
    for (int i = 0; i < pool->started; i++)
        cltune_join(pool->threads[i]);
    cltune_free_condition(&pool->is_done);
    cltune_free_condition(&pool->has_work);
    cltune_free_mutex(&pool->mutex);
    cltune_free_mutex(&pool->turn);
}

/* The caller holds the mutex. Each thread takes the next job, so a delayed one holds up no other. */
static inline void cltune_take_jobs(cltune_pool *pool)
{
    while (pool->next < pool->count) {
        const int number = pool->next++;
        cltune_unlock(&pool->mutex);
        pool->job(pool->argument, number);
        cltune_lock(&pool->mutex);
        if (--pool->unfinished == 0)
            cltune_wake(&pool->is_done);
    }
}

static inline CLTUNE_THREAD_FUNCTION cltune_work(void *argument)
{
    cltune_pool *pool = (cltune_pool *)argument;
    cltune_lock(&pool->mutex);
    for (cltune_take_jobs(pool); !pool->stopping; cltune_take_jobs(pool))
        cltune_sleep(&pool->has_work, &pool->mutex);
    cltune_unlock(&pool->mutex);
    return 0;
}

/* Runs `count` jobs in so many threads, of which the caller is one. */
static inline void cltune_share(cltune_pool *pool, int threads, int count, void (*job)(void *, int), void *argument)
{
    cltune_lock(&pool->turn);
    cltune_lock(&pool->mutex);
    pool->job = job;
    pool->argument = argument;
    pool->next = 0;
    pool->count = pool->unfinished = count;
    for (int i = 0; i < threads - 1; i++) {
        if (i < pool->started)
            cltune_wake(&pool->has_work);
        else
            pool->started += cltune_start(&pool->threads[pool->started], cltune_work, pool);
    }
    cltune_take_jobs(pool);
    while (pool->unfinished)
        cltune_sleep(&pool->is_done, &pool->mutex);
    cltune_unlock(&pool->mutex);
    cltune_unlock(&pool->turn);
}

typedef struct {
    char *to;
    const char *from;
    size_t bytes, step;
} cltune_copy_job;

static inline void cltune_copy_part(void *argument, int number)
{
    const cltune_copy_job *copy = (const cltune_copy_job *)argument;
    const size_t start = (size_t)number * copy->step, rest = copy->bytes - start;
    memcpy(copy->to + start, copy->from + start, rest < copy->step ? rest : copy->step);
}

/* A `memcpy` in several threads, as one cannot fill the memory bus. */
static inline void cltune_copy_bytes(cltune_pool *pool, void *to, const void *from, size_t bytes)
{
    const long long all = (long long)bytes;
    const long long threads = cltune_min(all / CLTUNE_LEAST_PART_BYTES, cltune_min(pool->cores, CLTUNE_MOST_THREADS));
    if (threads < 2) {
        memcpy(to, from, bytes);
        return;
    }
    const long long parts = threads * cltune_ceil_div(all, threads * CLTUNE_MOST_PART_BYTES);
    const long long step = cltune_ceil_div(all, parts * CLTUNE_PAGE) * CLTUNE_PAGE;
    cltune_copy_job copy = {(char *)to, (const char *)from, bytes, (size_t)step};
    cltune_share(pool, (int)threads, (int)cltune_ceil_div(all, step), cltune_copy_part, &copy);
}
