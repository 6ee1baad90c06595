#define THIRD (1.0f / 3)
