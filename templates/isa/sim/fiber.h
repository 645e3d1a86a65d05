// Stackful coroutines. A guard page for each would exceed vm.max_map_count, so each stack ends in a canary.
#if defined(__x86_64__) && defined(__ELF__)

struct Context { void* stack_pointer; };

extern "C" void kogen_switch_stack(void** save, void* resume);
asm(R"(
  .text
  .hidden kogen_switch_stack
  .globl kogen_switch_stack
kogen_switch_stack:
  push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx
  ret
)");

inline void switch_context(Context& from, Context& to) { kogen_switch_stack(&from.stack_pointer, to.stack_pointer); }

inline void prefetch_context(const Context& context) {
  for (int line = 0; line < 4; ++line) __builtin_prefetch((const char*)context.stack_pointer + 64 * line);
}

// `entry` must not return. It starts with the stack aligned as if it had been called.
inline void make_context(Context& context, char* stack, size_t bytes, void (*entry)()) {
  void** top = reinterpret_cast<void**>(stack + bytes);
  top[-1] = nullptr;
  top[-2] = reinterpret_cast<void*>(entry);
  context.stack_pointer = top - 8;
}

#else  // Portable, and several times slower.

#include <ucontext.h>
using Context = ucontext_t;

inline void switch_context(Context& from, Context& to) { swapcontext(&from, &to); }
inline void prefetch_context(const Context&) {}

inline void make_context(Context& context, char* stack, size_t bytes, void (*entry)()) {
  getcontext(&context);
  context.uc_stack.ss_sp = stack;
  context.uc_stack.ss_size = bytes;
  makecontext(&context, entry, 0);
}

#endif
