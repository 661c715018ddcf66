#include "runtime/plan_file.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <filesystem>

#include "runtime/plan_text.hpp"

namespace gemm8::impl {
namespace {

using Status = struct stat;

// Makes a system call, again if a signal interrupted it, and fails if it does.
template <class Call>
auto checked(const char* action, const std::string& path, const Call& call) {
  for (;;) {
    const auto result = call();
    if (result >= 0) return result;
    if (errno != EINTR)
      fail(GEMM8_FILE_ERROR, "cannot ", action, " ", path, ": ", std::generic_category().message(errno));
  }
}

class File {
 public:
  // O_NONBLOCK, because opening a pipe would wait for its other end.
  File(const std::string& path, int flags)
      : path_(path), descriptor_(checked((flags & O_CREAT) != 0 ? "write" : "read", path, [&] {
          return open(path.c_str(), flags | O_CLOEXEC | O_NONBLOCK, 0666);
        })) {}
  File(const File&) = delete;
  File& operator=(const File&) = delete;

  // A forked child shares the descriptor, so closing alone might leave the lock held.
  ~File() {
    flock(descriptor_, LOCK_UN);
    close(descriptor_);
  }

  Status status() const {
    Status status{};
    checked("read", path_, [&] { return fstat(descriptor_, &status); });
    return status;
  }

  // Stops soon after the largest plan's size.
  std::string read_text() const {
    if (!S_ISREG(status().st_mode)) fail(GEMM8_FILE_ERROR, path_, " is not a regular file: expected a plan's file");
    std::string text;
    std::array<char, 16384> chunk{};
    while (text.size() <= kMaxPlanBytes) {
      const ssize_t bytes = checked("read", path_, [&] { return read(descriptor_, chunk.data(), chunk.size()); });
      if (bytes == 0) break;
      text.append(chunk.data(), bytes);
    }
    return text;
  }

  void write_text(std::string_view text) const {
    checked("write", path_, [&] { return ftruncate(descriptor_, 0); });
    while (!text.empty()) {
      text.remove_prefix(checked("write", path_, [&] { return write(descriptor_, text.data(), text.size()); }));
    }
    checked("write", path_, [&] { return fsync(descriptor_); });
  }

  // Some file systems have no permissions to copy.
  void copy_permissions(const File& other) const { fchmod(descriptor_, other.status().st_mode & 0777); }

  // Waits for the lock. False if by then the path leads to another file, or to none.
  bool lock() const {
    checked("lock", path_, [&] { return flock(descriptor_, LOCK_EX); });
    const Status opened = status();
    Status named{};
    return lstat(path_.c_str(), &named) == 0 && named.st_dev == opened.st_dev && named.st_ino == opened.st_ino;
  }

 private:
  std::string path_;
  int descriptor_;
};

// Renaming over a link would replace the link, and leave the file that others read as it was.
std::string behind_links(std::filesystem::path path) {
  constexpr int kMaxLinks = 40;
  for (int links = 0; links < kMaxLinks; ++links) {
    std::error_code no_link;
    const std::filesystem::path target = std::filesystem::read_symlink(path, no_link);
    if (no_link) return path;
    path = path.parent_path() / target;
  }
  fail(GEMM8_FILE_ERROR, "cannot write ", path.string(), ": its links form a loop");
}

void write_merged(PlanEntries& entries, const std::string& path, const File& draft) {
  if (access(path.c_str(), F_OK) != 0) {
    draft.write_text(print_plan(entries));
    return;
  }
  const File old(path, O_RDONLY);
  const std::string text = old.read_text();
  try {
    if (!text.empty()) entries.merge(parse_plan(text, path));
  } catch (const DamagedPlan&) {
    std::string name = path + ".damaged";
    for (int count = 2; exists(std::filesystem::symlink_status(name)); ++count) name = concat(path, ".damaged.", count);
    const File kept(name, O_WRONLY | O_CREAT | O_EXCL);
    kept.copy_permissions(old);
    kept.write_text(text);
  }
  draft.write_text(print_plan(entries));
  draft.copy_permissions(old);
}

const gemm8_plan* load_startup_plan() {
  const char* path = std::getenv("GEMM8_PLAN");
  if (path == nullptr || *path == '\0') return nullptr;
  try {
    auto plan = std::make_unique<gemm8_plan>();
    plan->merge(load_plan(path));
    return plan.release();  // other threads may still call while the process exits
  } catch (const Error& error) {
    std::fprintf(stderr, "gemm8: ignoring GEMM8_PLAN: %s\n", error.what());
    return nullptr;
  }
}

}  // namespace

PlanEntries load_plan(const std::string& path) { return parse_plan(File(path, O_RDONLY).read_text(), path); }

// The draft is also the writers' lock. Whoever holds it renames or removes it, so nothing stays behind, and the draft
// of a writer that was killed is taken over by the next.
void save_plan(PlanEntries entries, const std::string& path) {
  if (path.empty()) fail(GEMM8_BAD_VALUE, "path is empty: expected a file's name");
  const std::string target = behind_links(path);
  const std::string draft_path = target + ".draft";
  for (;;) {
    const File draft(draft_path, O_WRONLY | O_CREAT | O_NOFOLLOW);
    if (!draft.lock()) continue;
    try {
      write_merged(entries, target, draft);
      checked("replace", target, [&] { return rename(draft_path.c_str(), target.c_str()); });
      return;
    } catch (...) {
      unlink(draft_path.c_str());
      throw;
    }
  }
}

const gemm8_plan* startup_plan() {
  static const gemm8_plan* const kPlan = load_startup_plan();
  return kPlan;
}

}  // namespace gemm8::impl
