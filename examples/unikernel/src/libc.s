// What `core` expects from the C library of a Linux target. A bare-metal target brings its own.

.section .text.libc, "ax"
.global memcpy, memmove, memset, memcmp, bcmp, rust_eh_personality, _Unwind_Resume

memmove:
    mov %rdi, %rax
    sub %rsi, %rax
    cmp %rdx, %rax
    jae memcpy
    // The destination starts inside the source, so copy backwards.
    mov %rdi, %rax
    mov %rdx, %rcx
    lea -1(%rdi, %rdx), %rdi
    lea -1(%rsi, %rdx), %rsi
    std
    rep movsb
    cld
    ret

memcpy:
    mov %rdi, %rax
    mov %rdx, %rcx
    rep movsb
    ret

memset:
    mov %rdi, %r8
    mov %esi, %eax
    mov %rdx, %rcx
    rep stosb
    mov %r8, %rax
    ret

memcmp:
bcmp:
    mov %rdx, %rcx
    xor %eax, %eax
    repe cmpsb
    seta %al
    sbb $0, %eax
    ret

// `core` is built to unwind, but a panic here never does.
rust_eh_personality:
_Unwind_Resume:
    ud2
