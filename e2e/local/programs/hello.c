// The least program, to be linked statically or to another C library.
#include <stdio.h>

int main(void) { puts("hello"); }
