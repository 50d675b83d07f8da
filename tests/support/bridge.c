// The other end of bridge.py: runs the CPU kernels' calls, as they come on standard input.
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

typedef void (*Work)(int64_t, int64_t, void*);
typedef struct {
  pthread_t thread;
  Work work;
  void* context;
  int64_t index;
} Job;

static void* run_job(void* argument) {
  Job* job = argument;
  job->work(job->index, job->index + 1, job->context);
  return NULL;
}

static int32_t parallel_for(int64_t begin, int64_t end, int64_t grain, Work work, void* context) {
  Job jobs[end];
  for (int64_t i = begin; i < end; i++) {
    jobs[i] = (Job){.work = work, .context = context, .index = i};
    if (pthread_create(&jobs[i].thread, NULL, run_job, &jobs[i])) abort();
  }
  for (int64_t i = begin; i < end; i++) pthread_join(jobs[i].thread, NULL);
  return 0;
}

static int64_t number(void) {
  int64_t value;
  if (fread(&value, sizeof value, 1, stdin) != 1) exit(0);
  return value;
}

// In an allocation that ends where the bytes do.
static char* bytes(int64_t misalignment, int64_t* size) {
  *size = number();
  char* start = malloc(misalignment + *size);
  if (!start || fread(start + misalignment, 1, *size, stdin) != (size_t)*size) abort();
  return start + misalignment;
}

int main(void) {
  for (;;) {
    int64_t size, threads = number(), count = number(), sizes[count], misalignments[count];
    char *path = bytes(0, &size), *name = bytes(0, &size), **words = (char**)bytes(0, &size), *tensors[count];
    for (int i = 0; i < count; i++) {
      const int64_t place = number();
      misalignments[i] = number();
      words[place] = tensors[i] = bytes(misalignments[i], &sizes[i]);
    }
    void* library = dlopen(path, RTLD_NOW);
    void (*kernel)(void*, void*, int64_t) = library ? dlsym(library, name) : NULL;
    if (!kernel) return fputs(dlerror(), stderr), 1;
    kernel(words, parallel_for, threads);
    for (int i = 0; i < count; i++) {
      fwrite(tensors[i], 1, sizes[i], stdout);
      free(tensors[i] - misalignments[i]);
    }
    fflush(stdout);
    free(path), free(name), free(words);
  }
}
