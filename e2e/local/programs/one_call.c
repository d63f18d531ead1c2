// A library that calls the driver's function CALL through the linker. It gives no arguments, so the call must be held.
int CALL(void);

int call(void) { return CALL(); }
