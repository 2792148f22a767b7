// Prints the rate in GB/s at which so many threads read memory: the best of several ways, each timed three times.
//
//   bandwidth THREADS
#include <omp.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>

constexpr size_t line = 8, lines = size_t(1) << 25;  // 2 GiB

// Each thread reads its share as so many streams, and may prefetch some lines ahead.
template <size_t streams, size_t ahead>
static double rate(const uint64_t *data) {
    constexpr size_t length = lines / streams - 5;  // keeps the streams in different sets of the cache
    const double start = omp_get_wtime();
    uint64_t total = 0;
#pragma omp parallel reduction(+ : total)
    {
        uint64_t sums[line] = {};
#pragma omp for schedule(static)
        for (size_t i = 0; i < length; i++)
            for (size_t stream = 0; stream < streams; stream++) {
                const uint64_t *words = data + (stream * length + i) * line;
                if (ahead) __builtin_prefetch(words + ahead * line, 0, 2);
#pragma omp simd
                for (size_t w = 0; w < line; w++) sums[w] += words[w];
            }
        for (uint64_t sum : sums) total += sum;
    }
    if (total != streams * length * line) abort();
    return total * sizeof *data / (omp_get_wtime() - start) / 1e9;
}

int main(int argc, char **argv) {
    if (argc != 2) return fputs("usage: bandwidth THREADS\n", stderr), 2;
    omp_set_num_threads(atoi(argv[1]));
    auto *data = static_cast<uint64_t *>(aligned_alloc(4096, (lines + 64) * line * sizeof(uint64_t)));
#pragma omp parallel for schedule(static)
    for (size_t i = 0; i < lines * line; i++) data[i] = 1;
    double best = 0;
    for (int run = 0; run < 3; run++)
        best = std::max({best, rate<1, 0>(data), rate<1, 64>(data), rate<4, 0>(data), rate<4, 32>(data), rate<8, 0>(data)});
    printf("%.1f\n", best);
}
