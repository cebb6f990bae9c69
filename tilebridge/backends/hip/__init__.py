"""AMD GPUs: HIP C++ compiled by clang, and launched through hip-python."""
