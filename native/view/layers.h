// A copy-on-write view of all files. The real ones are the lower layer, and are only read. The upper layer is a
// private folder, in which /a/b is <scratch>/files/a/b.
//
// A folder of the upper layer is sparse or whole. A name that a sparse folder lacks is looked up below. A whole
// one has every name, each unchanged one as a marked link to the lower layer, so the kernel's own listing,
// unlink and rename do the right thing in it. The sticky bit says that a folder is sparse.
//
// Nothing on the way to exec allocates, since that may follow a vfork.
#pragma once
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <sys/stat.h>

#ifdef __APPLE__
#define REAL(name) ::name
#else
#define REAL(name)                                 \
  ([] {                                            \
    static void* found;                            \
    if (!found) found = dlsym(RTLD_NEXT, #name);   \
    return (decltype(&::name))found;               \
  }())
#endif

namespace gw::view {

// What does not fit is cut, and is then still so long that the kernel refuses it.
struct Path {
  char text[PATH_MAX + 8];
  Path(const char* a = "", const char* b = "", const char* c = "") { text[0] = 0, add(a), add(b), add(c); }
  void add(const char* more, size_t most = PATH_MAX + 8);
  void drop_last();
  operator const char*() const { return text; }
};

// Reads the settings from the environment. Until they are there, every path is left as it is.
void start();
// The calling thread, and no other, sees the real files again.
void leave();
bool is_on();
const char* scratch();
// The entries of the environment that a child needs to share the view, ending in null.
char* const* settings();

int status(int folder, const char* path, struct stat* out, int flags);
// Turns a path of the upper layer into the one that the script knows.
void unmask(char* path);
bool path_of(int descriptor, Path& out);

// A path, with its links followed as the view has them. Each method makes ready for one kind of call, and gives
// the path to pass to the kernel, or null with errno set.
class Place {
 public:
  Place(int folder, const char* path, bool follow);
  const char* to_read() const;
  const char* to_enter() const;
  const char* to_open(int flags);
  const char* to_alter();
  const char* to_create();
  const char* to_remove(bool moving = false);
  bool is_outside() const { return layer == outside; }
  Path seen;

 private:
  enum { lower, upper, outside } layer = outside;
  bool sparse = false;
  int error = 0;
  Path real;
  bool walk(Path& rest, bool follow, int& links);
  const char* lift(bool with_contents);
};

int move(Place& from, Place& to, int (*call)(const char*, const char*, unsigned), unsigned flags);

}  // namespace gw::view
