// The other end of bridge.py. It runs calls of the CPU kernels as they arrive on standard input.
//
// A call consists of the number of threads, the number of tensors, the library's path, the function's name and its
// arguments. Then, for each tensor, come the index of the word that gets its address, its misalignment and its bytes.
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

static int64_t read_number(void) {
  int64_t value;
  if (fread(&value, sizeof value, 1, stdin) != 1) exit(0);
  return value;
}

// Reads a length and so many bytes, into an allocation that ends exactly where the bytes do.
static char* read_bytes(int64_t misalignment, int64_t* size) {
  *size = read_number();
  char* start = malloc(misalignment + *size);
  if (!start || fread(start + misalignment, 1, *size, stdin) != (size_t)*size) abort();
  return start + misalignment;
}

int main(void) {
  for (;;) {
    // Read the call.
    const int64_t threads = read_number();
    const int64_t count = read_number();
    int64_t ignored_size;
    char* path = read_bytes(0, &ignored_size);
    char* name = read_bytes(0, &ignored_size);
    char** words = (char**)read_bytes(0, &ignored_size);

    // Read its tensors, and put their new addresses into the arguments.
    char* tensors[count];
    int64_t sizes[count];
    int64_t misalignments[count];
    for (int i = 0; i < count; i++) {
      const int64_t word = read_number();
      misalignments[i] = read_number();
      tensors[i] = read_bytes(misalignments[i], &sizes[i]);
      words[word] = tensors[i];
    }

    // Run the kernel.
    void* library = dlopen(path, RTLD_NOW);
    void (*kernel)(void*, void*, int64_t) = library ? dlsym(library, name) : NULL;
    if (!kernel) {
      fputs(dlerror(), stderr);
      return 1;
    }
    kernel(words, parallel_for, threads);

    // Send every tensor back.
    for (int i = 0; i < count; i++) {
      fwrite(tensors[i], 1, sizes[i], stdout);
      free(tensors[i] - misalignments[i]);
    }
    fflush(stdout);
    free(path);
    free(name);
    free(words);
  }
}
