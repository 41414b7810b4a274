#include <far.h>
