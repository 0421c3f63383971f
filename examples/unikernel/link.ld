/* One image at 1 MiB, where virtual and physical addresses are equal. */
ENTRY(pvh_start)

PHDRS {
    image PT_LOAD;
    note PT_NOTE;
}

SECTIONS {
    . = 1M;
    .note.pvh : { KEEP(*(.note.pvh)) } :image :note
    .text : { *(.text .text.*) } :image
    .rodata : { *(.rodata .rodata.*) }
    .data : { *(.data .data.* .got .got.*) }
    .bss : { *(.bss .bss.*) }
    /DISCARD/ : { *(.eh_frame .eh_frame_hdr .gcc_except_table* .note.gnu.* .comment) }
}
