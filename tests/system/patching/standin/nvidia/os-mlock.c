#include "lookup.h"

int standin_first_frame(struct vm_area_struct *area);

static int nv_follow_pfn(struct vm_area_struct *vma, unsigned long address, unsigned long *pfn)
{
#ifdef STANDIN_OLD_KERNEL
    *pfn = follow_pte(vma, address);
#endif
    return -ENOSYS;
}

int standin_first_frame(struct vm_area_struct *area)
{
    unsigned long frame = 0;

    return nv_follow_pfn(area, 0, &frame) ?: frame;
}
