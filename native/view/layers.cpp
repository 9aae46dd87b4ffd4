#include "layers.h"

#include <dirent.h>
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>
#ifdef __APPLE__
#define st_atim st_atimespec
#define st_mtim st_mtimespec
#define PRELOAD "DYLD_INSERT_LIBRARIES"
#else
#include <sys/syscall.h>
#define PRELOAD "LD_PRELOAD"
#endif

namespace gw::view {
namespace {

constexpr char mark[] = "/././.", spare[] = "/.gpuwitness-spare";
constexpr int most_links = 40;
// Plain arrays, so that no constructor can run after another library's has called in.
char home[PATH_MAX], top[PATH_MAX + 8], *entries[4];
const char* writable = "";
pthread_t leaver;
bool left;

const char* refuse(int error) { return errno = error, nullptr; }
bool look(const char* path, struct stat& found) { return !status(AT_FDCWD, path, &found, AT_SYMLINK_NOFOLLOW); }
bool is_sparse(const struct stat& found) { return S_ISDIR(found.st_mode) && found.st_mode & S_ISVTX; }

bool is_under(const char* path, const char* folder, size_t size) {
  return !strncmp(path, folder, size) && (!path[size] || path[size] == '/');
}

bool stays_real(const char* path) {
  if (!strcmp(path, "/proc") || !strcmp(path, "/sys") || !strcmp(path, home)) return true;
  if (!strncmp(path, "/dev/", 5)) return !is_under(path, "/dev/shm", 8);
  for (const char *line = writable, *end; (end = strchr(line, '\n')); line = end + 1)
    if (is_under(path, line, end - line)) return true;
  return false;
}

bool read_link(const char* path, Path& out) {
  const ssize_t size = REAL(readlink)(path, out.text, PATH_MAX);
  return size > 0 && (out.text[size] = 0, true);
}

// Held while the upper layer is rearranged, against the job's other threads and processes.
struct Lock {
  const int file = REAL(open)(home, O_RDONLY | O_CLOEXEC);
  Lock() { while (flock(file, LOCK_EX) && errno == EINTR) {} }
  ~Lock() {
    const int error = errno;
    flock(file, LOCK_UN), close(file), errno = error;
  }
};

void copy_times(const char* path, const struct stat& model) {
  const timespec times[] = {model.st_atim, model.st_mtim};
  REAL(utimensat)(AT_FDCWD, path, times, AT_SYMLINK_NOFOLLOW);
}

Path beside(const char* path) {
  Path other(path);
  other.drop_last(), other.add(spare);
  return other;
}

bool pour(int from, int to) {
#ifdef __linux__
  // It shares blocks where the file system can. Where it is refused, the loop below goes on from there.
  while (syscall(SYS_copy_file_range, from, nullptr, to, nullptr, size_t(1) << 30, 0) > 0) {}
#endif
  char block[1 << 14];
  for (ssize_t size; (size = read(from, block, sizeof block));)
    for (ssize_t done = 0, more; done != size; done += more)
      if (size < 0 || (more = write(to, block + done, size - done)) < 0) return false;
  return true;
}

// Of a file or a link. The copy appears at once, and whole.
bool duplicate(const char* from, const struct stat& model, const char* to, bool with_contents) {
  const Path draft = beside(to);
  Path target;
  bool made;
  REAL(unlink)(draft);
  if (S_ISLNK(model.st_mode)) {
    made = read_link(from, target) && !REAL(symlink)(target, draft);
  } else {
    const int out = REAL(open)(draft, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    const int in = with_contents ? REAL(open)(from, O_RDONLY | O_CLOEXEC) : -1;
    made = out >= 0 && (!with_contents || (in >= 0 && pour(in, out))) && !REAL(fchmod)(out, model.st_mode & 0777);
    const int error = errno;
    close(in), close(out), errno = error;
  }
  return made && (copy_times(draft, model), !REAL(rename)(draft, to));
}

bool swap(const char* a, const char* b) {
#ifdef __APPLE__
  return !renamex_np(a, b, RENAME_SWAP);
#else
  return !syscall(SYS_renameat2, AT_FDCWD, a, AT_FDCWD, b, 2);
#endif
}

// Gives the upper layer this folder, and those above it.
bool lift_folder(const char* seen) {
  Path part;
  for (const char* next = seen; *next;) {
    const size_t size = 1 + strcspn(next + 1, "/");
    part.add(next, size), next += size;
    const Path mine(top, part), draft = beside(mine);
    struct stat found, below;
    const bool there = look(mine, found);
    if (there && S_ISDIR(found.st_mode)) continue;
    if (!look(part, below)) return false;
    if (!S_ISDIR(below.st_mode)) return refuse(ENOTDIR);
    REAL(unlink)(draft);
    if (REAL(mkdir)(draft, 0700) || REAL(chmod)(draft, (below.st_mode & 0777) | 0700 | S_ISVTX)) return false;
    copy_times(draft, below);
    if (there && swap(draft, mine)) REAL(unlink)(draft);
    else if (REAL(unlink)(mine), REAL(rename)(draft, mine)) return false;
  }
  return true;
}

bool lift_parent(const char* seen) {
  Path parent(seen);
  return parent.drop_last(), lift_folder(parent);
}

template <class Visit>
bool each_name(const char* folder, Visit visit) {
  DIR* listing = REAL(opendir)(folder);
  if (!listing) return false;
  bool well = true;
  for (dirent* entry; well && (entry = REAL(readdir)(listing));)
    if (strcmp(entry->d_name, ".") && strcmp(entry->d_name, "..")) well = visit(entry->d_name);
  const int error = errno;
  return closedir(listing), errno = error, well;
}

bool make_whole(const char* seen) {
  const Path mine(top, seen);
  struct stat found;
  if (!lift_folder(seen) || !look(mine, found)) return false;
  if (!is_sparse(found)) return true;
  const bool linked = each_name(Path(seen, "/"), [&](const char* name) {
    return !REAL(symlink)(Path(mark, Path(seen, "/", name)), Path(mine, "/", name)) || errno == EEXIST;
  });
  return linked && (copy_times(mine, found), !REAL(chmod)(mine, found.st_mode & 0777));
}

// A folder that moves can no longer find the lower layer by its own name, and nor can those in it.
bool make_all_whole(const char* seen) {
  return make_whole(seen) && each_name(Path(top, seen), [&](const char* name) {
    const Path inner(seen, "/", name);
    struct stat found;
    const bool is_folder = look(Place(AT_FDCWD, inner, false).to_read(), found) && S_ISDIR(found.st_mode);
    return !is_folder || make_all_whole(inner);
  });
}

char* entry_of(const char* name) {
  char* value = getenv(name);
  return value ? strdup(value - strlen(name) - 1) : nullptr;
}

}  // namespace

void Path::add(const char* more, size_t most) {
  const size_t used = strlen(text), room = sizeof text - 1 - used, size = strnlen(more, most < room ? most : room);
  memcpy(text + used, more, size), text[used + size] = 0;
}

void Path::drop_last() {
  if (char* slash = strrchr(text, '/')) *slash = 0;
}

void start() {
  const char* folder = getenv("GPUWITNESS_VIEW");
  if (!folder) return;
  entries[0] = entry_of("GPUWITNESS_VIEW"), entries[1] = entry_of(PRELOAD);
  if ((entries[2] = entry_of("GPUWITNESS_VIEW_WRITABLE"))) writable = strchr(entries[2], '=') + 1;
  snprintf(home, sizeof home, "%s", folder), snprintf(top, sizeof top, "%s/files", home);
}

void leave() { leaver = pthread_self(), left = true; }
bool is_on() { return *top && !(left && pthread_equal(leaver, pthread_self())); }
const char* scratch() { return home; }
char* const* settings() { return entries; }

int status(int folder, const char* path, struct stat* out, int flags) {
#ifdef __APPLE__
  return fstatat(folder, path, out, flags);
#else
  return syscall(SYS_newfstatat, folder, path, out, flags);  // Before 2.33, glibc had no function of this name.
#endif
}

void unmask(char* path) {
  const size_t size = strlen(top);
  if (!size || !is_under(path, top, size)) return;
  memmove(path, path + size, strlen(path + size) + 1);
  if (!*path) strcpy(path, "/");
}

bool path_of(int descriptor, Path& out) {
  if (descriptor == AT_FDCWD) return REAL(getcwd)(out.text, PATH_MAX);
#ifdef __APPLE__
  return fcntl(descriptor, F_GETPATH, out.text) != -1;
#else
  char link[32];
  snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
  return read_link(link, out) && out.text[0] == '/';
#endif
}

Place::Place(int folder, const char* path, bool follow) : real(path ? path : "") {
  Path rest;
  if (!path) error = EFAULT;
  if (!is_on() || !path || !*path || (*path != '/' && !path_of(folder, rest))) return;
  const int before = errno;
  if (*path != '/') rest.add("/");
  rest.add(path), unmask(rest.text);
  if (strlen(rest) >= PATH_MAX) error = ENAMETOOLONG;
  for (int links = 0; !error && !walk(rest, follow, links);)
    if (links > most_links) error = ELOOP;
  errno = before;
}

// False if it met `..` or a link, and has left in `rest` the path to walk instead.
bool Place::walk(Path& rest, bool follow, int& links) {
  struct stat found;
  Path target;
  seen.text[0] = real.text[0] = 0, real.add(top), layer = upper, sparse = look(top, found) && is_sparse(found);
  for (const char* next = rest; *(next += strspn(next, "/"));) {
    const char* name = next;
    const size_t size = strcspn(name, "/");
    next += size;
    if (size == 1 && *name == '.') continue;
    if (size == 2 && !strncmp(name, "..", 2)) return seen.drop_last(), rest = Path(seen, "/", next), false;
    seen.add(name - 1, size + 1), real.add(name - 1, size + 1);
    if (stays_real(seen)) return seen.add(next), real = seen, layer = outside, sparse = false, true;
    if (layer == upper) {
      const bool there = look(real, found), falls = !there && sparse;
      sparse = there && is_sparse(found);
      if (falls) real = seen, layer = lower;
      else if (!there || !S_ISLNK(found.st_mode) || !read_link(real, target)) continue;
      else if (!strncmp(target, mark, sizeof mark - 1)) real = Path(target.text + sizeof mark - 1), layer = lower;
    }
    if ((*next || follow) && read_link(real, target)) {
      seen.drop_last(), links++;
      rest = target.text[0] == '/' ? Path(target, next) : Path(Path(seen, "/"), target, next);
      return unmask(rest.text), false;
    }
  }
  return true;
}

const char* Place::to_read() const { return error ? refuse(error) : real.text; }
const char* Place::to_enter() const { return !error && sparse && *seen.text ? seen.text : to_read(); }

const char* Place::lift(bool with_contents) {
  const Lock lock;
  const Path mine(top, seen);
  struct stat below, found;
  if (!look(real, below)) return nullptr;
  if (S_ISDIR(below.st_mode)) {
    if (!make_whole(seen)) return nullptr;
  } else {
    if (!S_ISREG(below.st_mode) && !S_ISLNK(below.st_mode)) return refuse(EPERM);
    // Until its folders are lifted, `mine` may lead through a marked link to the real file.
    if (!lift_parent(seen)) return nullptr;
    const bool done = look(mine, found) && S_ISREG(found.st_mode);
    if (!done && !duplicate(real, below, mine, with_contents)) return nullptr;
  }
  return layer = upper, sparse = false, real = mine;
}

const char* Place::to_open(int flags) {
  if (error || layer == outside) return to_read();
  if (sparse) return lift(false);
  if (layer == upper || !(flags & (O_ACCMODE | O_CREAT | O_TRUNC))) return real;
  struct stat below;
  if (!look(real, below)) return flags & O_CREAT ? to_create() : nullptr;
  if (flags & O_CREAT && flags & O_EXCL) return refuse(EEXIST);
  if (S_ISDIR(below.st_mode)) return lift(false);  // O_TMPFILE names a folder.
  if (!S_ISREG(below.st_mode)) return real;
  return REAL(access)(real, W_OK) ? nullptr : lift(!(flags & O_TRUNC));
}

const char* Place::to_alter() { return !error && (layer == lower || sparse) ? lift(true) : to_read(); }

const char* Place::to_create() {
  if (error || layer != lower) return to_read();
  struct stat below;
  if (look(real, below)) return refuse(EEXIST);
  if (errno != ENOENT) return nullptr;
  const Lock lock;
  return lift_parent(seen) ? (layer = upper, real = Path(top, seen)).text : nullptr;
}

const char* Place::to_remove(bool moving) {
  if (error || layer == outside) return to_read();
  struct stat found, below;
  if (!look(real, found)) return to_create();
  const Lock lock;
  Path parent(seen);
  parent.drop_last();
  if (look(seen, below) && !make_whole(parent)) return nullptr;
  if (S_ISDIR(found.st_mode) && !(moving ? make_all_whole(seen) : make_whole(seen))) return nullptr;
  return layer = upper, real = Path(top, seen);
}

int move(Place& from, Place& to, int (*call)(const char*, const char*, unsigned), unsigned flags) {
  if (from.is_outside() != to.is_outside()) return errno = EXDEV, -1;
  const char *source = from.to_remove(true), *target = source ? to.to_remove(true) : nullptr;
  if (!target) return -1;
  if (!call(source, target, flags)) return 0;
  // Before Linux 5.19, Landlock lets nothing move to another folder.
  struct stat found;
  if (errno != EXDEV || flags || from.is_outside() || !look(source, found) || S_ISDIR(found.st_mode)) return -1;
  const Lock lock;
  return duplicate(source, found, target, true) ? REAL(unlink)(source) : -1;
}

}  // namespace gw::view
