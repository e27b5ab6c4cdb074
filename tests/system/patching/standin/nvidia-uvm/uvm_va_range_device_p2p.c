#include <linux/module.h>
#include <linux/page_ref.h>

struct card {
    struct card *parent;
    bool cdmm_enabled;
};

int alloc_device_p2p_mem(struct card *gpu, struct page **pages);

static bool pci_p2pdma_page_free(struct page *candidate)
{
    return page_ref_count(candidate) == 1;
}

int alloc_device_p2p_mem(struct card *gpu, struct page **pages)
{
    for (; *pages; pages++) {
        struct page *page = *pages;

        if (!pci_p2pdma_page_free(page))
            return -EBUSY;
    }
    return 0;
}

MODULE_LICENSE("Dual MIT/GPL");
