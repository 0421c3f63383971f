// From the PVH entry point (32-bit, paging off) to `main` in long mode.
// Interrupts stay off, because code built for a Linux target uses the red zone.

.set XEN_ELFNOTE_PHYS32_ENTRY, 18
.set CR0_MONITOR_COPROCESSOR, 1 << 1
.set CR0_PAGING, 1 << 31
.set CR4_PAE, 1 << 5
.set CR4_SSE, 3 << 9
.set MSR_EFER, 0xc0000080
.set EFER_LONG_MODE, 1 << 8
.set PRESENT_WRITABLE, 0x03
.set UNCACHED, 0x18
.set HUGE, 0x80

.section .note.pvh, "a", @note
.balign 4
    .long 4, 8, XEN_ELFNOTE_PHYS32_ENTRY
    .asciz "Xen"
    .quad pvh_start

.section .text.boot, "ax"
.code32
.global pvh_start
pvh_start:
    mov $level_4_table, %eax
    mov %eax, %cr3
    mov $(CR4_PAE | CR4_SSE), %eax
    mov %eax, %cr4
    mov $MSR_EFER, %ecx
    rdmsr
    or $EFER_LONG_MODE, %eax
    wrmsr
    mov %cr0, %eax
    or $(CR0_PAGING | CR0_MONITOR_COPROCESSOR), %eax
    mov %eax, %cr0
    lgdt gdt_pointer
    ljmp $(code_segment - gdt), $long_mode
.code64
long_mode:
    mov $stack_top, %esp
    call {main}

.section .data.boot, "aw"
// The first 4 GiB map to themselves. Devices live in the upper half, which is uncached.
.balign 4096
level_2_tables:
.set page, 0
.rept 2048
    .quad (page << 21) | PRESENT_WRITABLE | HUGE | (page / 1024 * UNCACHED)
    .set page, page + 1
.endr
level_3_table:
.irp table, 0, 1, 2, 3
    .quad level_2_tables + \table * 4096 + PRESENT_WRITABLE
.endr
.balign 4096
level_4_table:
    .quad level_3_table + PRESENT_WRITABLE
.balign 4096
gdt:
    .quad 0
code_segment:
    .quad 0x00209b0000000000 // present, executable, 64-bit
gdt_pointer:
    .word gdt_pointer - gdt - 1
    .long gdt

.section .bss.stack, "aw", @nobits
.balign 16
    .skip 1 << 20
stack_top:
