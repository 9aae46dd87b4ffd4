// The C library's calls that take a path, each passed on with the path that the view has for it.
#include <dirent.h>
#include <errno.h>
#include <spawn.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/statvfs.h>
#include <sys/time.h>
#include <sys/un.h>
#include <unistd.h>
#include <utime.h>

#include "layers.h"

#define EXPORT extern "C" __attribute__((visibility("default")))
#ifdef __APPLE__
#include <crt_externs.h>
#define environ (*_NSGetEnviron())
#define CALL(type, name, ...)                                                                    \
  static type view_##name(__VA_ARGS__);                                                          \
  __attribute__((used, section("__DATA,__interpose"))) static const void* const pair_##name[] = { \
      (const void*)&view_##name, (const void*)&::name};                                          \
  static type view_##name(__VA_ARGS__)
#else
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <sys/xattr.h>
#define CALL(type, name, ...)                          \
  EXPORT type view_##name(__VA_ARGS__) __asm__(#name); \
  type view_##name(__VA_ARGS__)
#define ALIAS(other, name) __asm__(".globl " #other "\n.type " #other ", %function\n.set " #other ", " #name);
#endif

using namespace gw::view;
typedef const char* Text;
typedef char* const* Texts;

// Returns `call`, in which `real` is the path made ready.
#define AT(folder, follow, purpose, call) \
  Place place(folder, path, follow);      \
  Text real = place.purpose;              \
  return real ? call : -1
#define FOLLOWING(purpose, call) AT(AT_FDCWD, true, purpose, call)
#define ITSELF(purpose, call) AT(AT_FDCWD, false, purpose, call)

static bool follows(int flags) { return !(flags & AT_SYMLINK_NOFOLLOW); }

EXPORT __attribute__((constructor)) void gpuwitness_view_start() { start(); }
EXPORT void gpuwitness_view_leave() { leave(); }

// For a writer that goes to the kernel without the C library. `out` has room for a Path.
EXPORT int gpuwitness_view_replace(Text path, char* out) { FOLLOWING(to_remove(), (strcpy(out, real), 0)); }

// Opening.

static int open_in(int folder, Text path, int flags, va_list rest) {
#ifdef O_TMPFILE
  const bool makes = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE;
#else
  const bool makes = flags & O_CREAT;
#endif
  const int mode = makes ? va_arg(rest, int) : 0;
  const bool follow = !(flags & O_NOFOLLOW) && !(flags & O_CREAT && flags & O_EXCL);
  AT(folder, follow, to_open(flags), REAL(openat)(folder, real, flags, mode));
}

#define OPEN_IN(folder)                                \
  va_list rest;                                        \
  va_start(rest, flags);                               \
  const int file = open_in(folder, path, flags, rest); \
  va_end(rest);                                        \
  return file
CALL(int, open, Text path, int flags, ...) { OPEN_IN(AT_FDCWD); }
CALL(int, openat, int folder, Text path, int flags, ...) { OPEN_IN(folder); }
CALL(int, creat, Text path, mode_t mode) { return view_open(path, O_WRONLY | O_CREAT | O_TRUNC, mode); }

static int flags_of(Text mode) {
  if (*mode == 'r') return strchr(mode, '+') ? O_RDWR : O_RDONLY;
  return O_WRONLY | O_CREAT | (*mode == 'w' ? O_TRUNC : 0) | (strchr(mode, 'x') ? O_EXCL : 0);
}

CALL(FILE*, fopen, Text path, Text mode) {
  Place place(AT_FDCWD, path, true);
  Text real = place.to_open(flags_of(mode));
  return real ? REAL(fopen)(real, mode) : nullptr;
}

CALL(FILE*, freopen, Text path, Text mode, FILE* stream) {
  Place place(AT_FDCWD, path, true);
  Text real = place.to_open(flags_of(mode));
  return real || !path ? REAL(freopen)(real, mode, stream) : nullptr;
}

CALL(DIR*, opendir, Text path) {
  Place place(AT_FDCWD, path, true);
  Text real = place.to_open(O_RDONLY);
  return real ? REAL(opendir)(real) : nullptr;
}

// A link may be a marked one, so the caller has to ask lstat.
CALL(dirent*, readdir, DIR* listing) {
  dirent* entry = REAL(readdir)(listing);
  if (entry && entry->d_type == DT_LNK && is_on()) entry->d_type = DT_UNKNOWN;
  return entry;
}

// Looking.

CALL(int, fstatat, int folder, Text path, struct stat* out, int flags) {
  if (!path) return status(folder, path, out, flags);
  AT(folder, follows(flags), to_read(), status(folder, real, out, flags));
}
CALL(int, stat, Text path, struct stat* out) { return view_fstatat(AT_FDCWD, path, out, 0); }
CALL(int, lstat, Text path, struct stat* out) { return view_fstatat(AT_FDCWD, path, out, AT_SYMLINK_NOFOLLOW); }
CALL(int, statvfs, Text path, struct statvfs* out) { FOLLOWING(to_enter(), REAL(statvfs)(real, out)); }
CALL(int, access, Text path, int mode) { FOLLOWING(to_enter(), REAL(access)(real, mode)); }
CALL(int, faccessat, int folder, Text path, int mode, int flags) {
  AT(folder, follows(flags), to_enter(), REAL(faccessat)(folder, real, mode, flags));
}
CALL(ssize_t, readlinkat, int folder, Text path, char* out, size_t size) {
  AT(folder, false, to_read(), REAL(readlinkat)(folder, real, out, size));
}
CALL(ssize_t, readlink, Text path, char* out, size_t size) { return view_readlinkat(AT_FDCWD, path, out, size); }
CALL(int, chdir, Text path) { FOLLOWING(to_enter(), REAL(chdir)(real)); }

CALL(char*, getcwd, char* out, size_t size) {
  if ((out = REAL(getcwd)(out, size))) unmask(out);
  return out;
}

CALL(char*, realpath, Text path, char* out) {
  Place place(AT_FDCWD, path, true);
  Path found;
  Text real = place.to_read();
  if (!real || !REAL(realpath)(real, found.text)) return nullptr;
  if (!place.is_outside()) found = Path(*place.seen.text ? place.seen.text : "/");
  return out ? strcpy(out, found) : strdup(found);
}

// Making.

CALL(int, mkdirat, int folder, Text path, mode_t mode) {
  AT(folder, false, to_create(), REAL(mkdirat)(folder, real, mode & ~S_ISVTX));
}
CALL(int, mkdir, Text path, mode_t mode) { return view_mkdirat(AT_FDCWD, path, mode); }
CALL(int, mkfifo, Text path, mode_t mode) { ITSELF(to_create(), REAL(mkfifo)(real, mode)); }
CALL(int, symlinkat, Text target, int folder, Text path) {
  AT(folder, false, to_create(), REAL(symlinkat)(target, folder, real));
}
CALL(int, symlink, Text target, Text path) { return view_symlinkat(target, AT_FDCWD, path); }

CALL(int, linkat, int old_folder, Text old_path, int folder, Text path, int flags) {
  Place old(old_folder, old_path, flags & AT_SYMLINK_FOLLOW);
  Text source = old.to_alter();
  if (!source) return -1;
  AT(folder, false, to_create(), REAL(linkat)(old_folder, source, folder, real, flags));
}
CALL(int, link, Text old_path, Text path) { return view_linkat(AT_FDCWD, old_path, AT_FDCWD, path, 0); }

// `make` fills in the Xs, which lie in the pattern's last name.
template <class Make>
static int temporary(char* pattern, Make make) {
  Place place(AT_FDCWD, pattern, false);
  Text real = place.to_create(), slash = strrchr(pattern, '/');
  if (!real) return -1;
  Path mine(real);
  const int result = make(mine.text);
  const size_t size = strlen(slash ? slash + 1 : pattern);
  if (result >= 0) memcpy(pattern + strlen(pattern) - size, mine.text + strlen(mine) - size, size);
  return result;
}

CALL(int, mkostemps, char* pattern, int suffix, int flags) {
  return temporary(pattern, [=](char* mine) { return REAL(mkostemps)(mine, suffix, flags); });
}
CALL(int, mkostemp, char* pattern, int flags) { return view_mkostemps(pattern, 0, flags); }
CALL(int, mkstemps, char* pattern, int suffix) { return view_mkostemps(pattern, suffix, 0); }
CALL(int, mkstemp, char* pattern) { return view_mkostemps(pattern, 0, 0); }
CALL(char*, mkdtemp, char* pattern) {
  return temporary(pattern, [](char* mine) { return REAL(mkdtemp)(mine) ? 0 : -1; }) ? nullptr : pattern;
}

CALL(FILE*, tmpfile) {
  if (!is_on()) return REAL(tmpfile)();
  Path name(scratch(), "/XXXXXX");
  const int file = REAL(mkstemp)(name.text);
  return file < 0 ? nullptr : (REAL(unlink)(name), fdopen(file, "w+"));
}

// Removing and moving.

CALL(int, unlinkat, int folder, Text path, int flags) {
  AT(folder, false, to_remove(), REAL(unlinkat)(folder, real, flags));
}
CALL(int, unlink, Text path) { return view_unlinkat(AT_FDCWD, path, 0); }
CALL(int, rmdir, Text path) { return view_unlinkat(AT_FDCWD, path, AT_REMOVEDIR); }
CALL(int, remove, Text path) { ITSELF(to_remove(), REAL(remove)(real)); }

CALL(int, renameat, int old_folder, Text old_path, int folder, Text path) {
  if (!is_on()) return REAL(renameat)(old_folder, old_path, folder, path);
  Place from(old_folder, old_path, false), to(folder, path, false);
  return move(from, to, [](Text a, Text b, unsigned) { return REAL(rename)(a, b); }, 0);
}
CALL(int, rename, Text old_path, Text path) { return view_renameat(AT_FDCWD, old_path, AT_FDCWD, path); }

// Altering.

CALL(int, truncate, Text path, off_t size) {
  FOLLOWING(to_open(O_WRONLY | (size ? 0 : O_TRUNC)), REAL(truncate)(real, size));
}
CALL(int, fchmodat, int folder, Text path, mode_t mode, int flags) {
  AT(folder, follows(flags), to_alter(), REAL(fchmodat)(folder, real, mode & ~S_ISVTX, flags));
}
CALL(int, chmod, Text path, mode_t mode) { return view_fchmodat(AT_FDCWD, path, mode, 0); }
CALL(int, fchownat, int folder, Text path, uid_t user, gid_t group, int flags) {
  AT(folder, follows(flags), to_alter(), REAL(fchownat)(folder, real, user, group, flags));
}
CALL(int, chown, Text path, uid_t user, gid_t group) { return view_fchownat(AT_FDCWD, path, user, group, 0); }
CALL(int, lchown, Text path, uid_t user, gid_t group) { ITSELF(to_alter(), REAL(lchown)(real, user, group)); }
CALL(int, utime, Text path, const utimbuf* times) { FOLLOWING(to_alter(), REAL(utime)(real, times)); }
CALL(int, utimes, Text path, const timeval* times) { FOLLOWING(to_alter(), REAL(utimes)(real, times)); }
CALL(int, utimensat, int folder, Text path, const timespec* times, int flags) {
  AT(folder, follows(flags), to_alter(), REAL(utimensat)(folder, real, times, flags));
}

// A descriptor that only reads may be one of the lower layer, and can still alter its file.
static bool only_reads(int file, Path& path) {
  return is_on() && (fcntl(file, F_GETFL) & O_ACCMODE) == O_RDONLY && path_of(file, path);
}

CALL(int, fchmod, int file, mode_t mode) {
  Path path;
  return only_reads(file, path) ? view_chmod(path, mode) : REAL(fchmod)(file, mode);
}
CALL(int, fchown, int file, uid_t user, gid_t group) {
  Path path;
  return only_reads(file, path) ? view_chown(path, user, group) : REAL(fchown)(file, user, group);
}
CALL(int, futimens, int file, const timespec* times) {
  Path path;
  return only_reads(file, path) ? view_utimensat(AT_FDCWD, path, times, 0) : REAL(futimens)(file, times);
}

// Sockets. An address holds only about a hundred bytes, so a socket lies at the top, and the view links to it.

static bool is_named(const sockaddr* address, socklen_t size, Path& path) {
  const socklen_t header = offsetof(sockaddr_un, sun_path);
  if (is_on() && address && size > header && address->sa_family == AF_UNIX)
    path.add(((const sockaddr_un*)address)->sun_path, size - header);
  return *path.text;
}

static int at_socket(int (*call)(int, const sockaddr*, socklen_t), int socket, Text path) {
  sockaddr_un address = {};
  if (strlen(path) >= sizeof address.sun_path) return errno = ENAMETOOLONG, -1;
  address.sun_family = AF_UNIX, strcpy(address.sun_path, path);
  return call(socket, (sockaddr*)&address, sizeof address);
}

CALL(int, bind, int socket, const sockaddr* address, socklen_t size) {
  Path path, mine(scratch(), "/XXXXXX");
  if (!is_named(address, size, path)) return REAL(bind)(socket, address, size);
  if (!REAL(mkdtemp)(mine.text)) return -1;
  mine.add("/s");
  if (view_symlink(mine, path)) return errno = errno == EEXIST ? EADDRINUSE : errno, -1;
  return at_socket(REAL(bind), socket, mine);
}

CALL(int, connect, int socket, const sockaddr* address, socklen_t size) {
  Path path;
  if (!is_named(address, size, path)) return REAL(connect)(socket, address, size);
  FOLLOWING(to_read(), at_socket(REAL(connect), socket, real));
}

// Starting programs. A child shares the view even if it is given an environment of its own.

template <class Start>
static int with_view(Text path, bool searched, Texts given, Start begin) {
  size_t count = 0, used = 0;
  while (given && given[count]) count++;
  char** all = (char**)__builtin_alloca((count + 4) * sizeof(char*));
  for (; used < count; used++) all[used] = given[used];
  for (Texts setting = settings(); *setting; setting++) {
    size_t at = 0;
    while (at < count && strncmp(all[at], *setting, strcspn(*setting, "=") + 1)) at++;
    if (at == count) all[used++] = *setting;
  }
  all[used] = nullptr;
  // A program of the lower layer keeps the name that it was given, by which a script finds its own folder.
  const Place place(AT_FDCWD, path, true);
  Text real = place.to_read();
  const bool as_given = (searched && !strchr(path, '/')) || !real || (!strcmp(real, place.seen) && !REAL(access)(path, F_OK));
  return begin(as_given ? path : real, all);
}

CALL(int, execve, Text path, Texts arguments, Texts given) {
  return with_view(path, false, given, [=](Text real, Texts all) { return REAL(execve)(real, arguments, all); });
}
CALL(int, execv, Text path, Texts arguments) { return view_execve(path, arguments, environ); }

#define SPAWN(name, searched)                                                                                  \
  CALL(int, name, pid_t* child, Text path, const posix_spawn_file_actions_t* actions,                          \
       const posix_spawnattr_t* options, Texts arguments, Texts given) {                                       \
    return with_view(path, searched, given,                                                                    \
                     [=](Text real, Texts all) { return REAL(name)(child, real, actions, options, arguments, all); }); \
  }
SPAWN(posix_spawn, false)
SPAWN(posix_spawnp, true)

#ifdef __linux__

CALL(int, execvp, Text path, Texts arguments) {
  return with_view(path, true, environ, [=](Text real, Texts all) { return REAL(execvpe)(real, arguments, all); });
}

__attribute__((noinline)) static Text library_at(Text path) {
  static thread_local char kept[sizeof(Path)];
  if (!path || !strchr(path, '/') || strchr(path, '$')) return path;
  const Place place(AT_FDCWD, path, true);
  Text real = place.to_read();
  return real && strcmp(real, place.seen) && !place.is_outside() ? strcpy(kept, real) : path;
}

// The loader searches where its caller says, and knows the caller by the return address: hence the tail call.
CALL(void*, dlopen, Text path, int flags) { return REAL(dlopen)(library_at(path), flags); }

CALL(int, renameat2, int old_folder, Text old_path, int folder, Text path, unsigned flags) {
  if (!is_on()) return syscall(SYS_renameat2, old_folder, old_path, folder, path, flags);
  Place from(old_folder, old_path, false), to(folder, path, false);
  const auto call = [](Text a, Text b, unsigned how) { return int(syscall(SYS_renameat2, AT_FDCWD, a, AT_FDCWD, b, how)); };
  return move(from, to, call, flags);
}

CALL(int, statx, int folder, Text path, int flags, unsigned mask, void* out) {
  if (!path) return syscall(SYS_statx, folder, path, flags, mask, out);
  AT(folder, follows(flags), to_read(), syscall(SYS_statx, folder, real, flags, mask, out));
}

CALL(int, __xstat, int, Text path, struct stat* out) { return view_stat(path, out); }
CALL(int, __lxstat, int, Text path, struct stat* out) { return view_lstat(path, out); }
CALL(int, __fxstatat, int, int folder, Text path, struct stat* out, int flags) {
  return view_fstatat(folder, path, out, flags);
}
CALL(int, statfs, Text path, struct statfs* out) { FOLLOWING(to_enter(), REAL(statfs)(real, out)); }
CALL(int, eaccess, Text path, int mode) { return view_faccessat(AT_FDCWD, path, mode, AT_EACCESS); }
CALL(int, lutimes, Text path, const timeval* times) { ITSELF(to_alter(), REAL(lutimes)(real, times)); }

#define ATTRIBUTES(l, HOW)                                                                                       \
  CALL(ssize_t, l##listxattr, Text path, char* out, size_t size) {                                               \
    HOW(to_read(), REAL(l##listxattr)(real, out, size));                                                         \
  }                                                                                                              \
  CALL(ssize_t, l##getxattr, Text path, Text name, void* out, size_t size) {                                     \
    HOW(to_read(), REAL(l##getxattr)(real, name, out, size));                                                    \
  }                                                                                                              \
  CALL(int, l##setxattr, Text path, Text name, const void* value, size_t size, int flags) {                      \
    HOW(to_alter(), REAL(l##setxattr)(real, name, value, size, flags));                                          \
  }                                                                                                              \
  CALL(int, l##removexattr, Text path, Text name) { HOW(to_alter(), REAL(l##removexattr)(real, name)); }
ATTRIBUTES(, FOLLOWING)
ATTRIBUTES(l, ITSELF)

// On a 64-bit machine these are other names for the same calls.
#define LARGE(name) ALIAS(name##64, name)
LARGE(open) LARGE(openat) LARGE(creat) LARGE(fopen) LARGE(freopen) LARGE(readdir) LARGE(truncate) LARGE(tmpfile)
LARGE(stat) LARGE(lstat) LARGE(fstatat) LARGE(__xstat) LARGE(__lxstat) LARGE(__fxstatat) LARGE(statfs) LARGE(statvfs)
LARGE(mkstemp) LARGE(mkstemps) LARGE(mkostemp) LARGE(mkostemps)
ALIAS(__open_2, open) ALIAS(__open64_2, open) ALIAS(__openat_2, openat) ALIAS(__openat64_2, openat)
ALIAS(__realpath_chk, realpath) ALIAS(__readlink_chk, readlink) ALIAS(__getcwd_chk, getcwd) ALIAS(euidaccess, eaccess)

#endif
