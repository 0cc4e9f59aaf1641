// Preloaded, this makes calls on files under $STALLED_FOLDER wait for as long as the file $STALL exists, as they
// would on a network file system whose server has gone.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define NEXT(function) ((__typeof__(&function))dlsym(RTLD_NEXT, #function))

static void stall_path(const char* path) {
  const char* folder = getenv("STALLED_FOLDER");
  while (strncmp(path, folder, strlen(folder)) == 0 && access(getenv("STALL"), F_OK) == 0) {
    usleep(2000);
  }
}

static void stall_descriptor(int fd) {
  char link[64], path[4096] = "";
  snprintf(link, sizeof(link), "/proc/self/fd/%d", fd);
  if (readlink(link, path, sizeof(path) - 1) > 0) {
    stall_path(path);
  }
}

ssize_t pwrite(int fd, const void* data, size_t size, off_t offset) {
  return stall_descriptor(fd), NEXT(pwrite)(fd, data, size, offset);
}

int close(int fd) {
  return stall_descriptor(fd), NEXT(close)(fd);
}

int mkdir(const char* path, mode_t mode) {
  return stall_path(path), NEXT(mkdir)(path, mode);
}

int stat64(const char* path, struct stat64* result) {
  return stall_path(path), NEXT(stat64)(path, result);
}

int lstat64(const char* path, struct stat64* result) {
  return stall_path(path), NEXT(lstat64)(path, result);
}

int fstat64(int fd, struct stat64* result) {
  return stall_descriptor(fd), NEXT(fstat64)(fd, result);
}
