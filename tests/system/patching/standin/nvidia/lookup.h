// Stands in for the interface of Linux 6.12, whichever headers the tests have.
#include <linux/module.h>

struct vm_area_struct;

struct follow_pfnmap_args {
    struct vm_area_struct *vma;
    unsigned long address, pfn;
};

static inline int follow_pfnmap_start(struct follow_pfnmap_args *args)
{
    args->pfn = args->address >> 12;
    return 0;
}

static inline void follow_pfnmap_end(struct follow_pfnmap_args *args)
{
}
