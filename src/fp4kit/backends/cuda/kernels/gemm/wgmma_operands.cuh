// Inline PTX has no way to name an array of registers, so these macros spell out the accumulators for each wgmma N.
#pragma once

#define FOUR(i) "+f"(acc[i]), "+f"(acc[i + 1]), "+f"(acc[i + 2]), "+f"(acc[i + 3])

#define NAMES_8 "%0, %1, %2, %3"
#define ACC_8 FOUR(0)
#define NAMES_16 NAMES_8 ", %4, %5, %6, %7"
#define ACC_16 ACC_8, FOUR(4)
#define NAMES_24 NAMES_16 ", %8, %9, %10, %11"
#define ACC_24 ACC_16, FOUR(8)
#define NAMES_32 NAMES_24 ", %12, %13, %14, %15"
#define ACC_32 ACC_24, FOUR(12)
#define NAMES_40 NAMES_32 ", %16, %17, %18, %19"
#define ACC_40 ACC_32, FOUR(16)
#define NAMES_48 NAMES_40 ", %20, %21, %22, %23"
#define ACC_48 ACC_40, FOUR(20)
#define NAMES_56 NAMES_48 ", %24, %25, %26, %27"
#define ACC_56 ACC_48, FOUR(24)
#define NAMES_64 NAMES_56 ", %28, %29, %30, %31"
#define ACC_64 ACC_56, FOUR(28)
#define NAMES_72 NAMES_64 ", %32, %33, %34, %35"
#define ACC_72 ACC_64, FOUR(32)
#define NAMES_80 NAMES_72 ", %36, %37, %38, %39"
#define ACC_80 ACC_72, FOUR(36)
#define NAMES_88 NAMES_80 ", %40, %41, %42, %43"
#define ACC_88 ACC_80, FOUR(40)
#define NAMES_96 NAMES_88 ", %44, %45, %46, %47"
#define ACC_96 ACC_88, FOUR(44)
#define NAMES_104 NAMES_96 ", %48, %49, %50, %51"
#define ACC_104 ACC_96, FOUR(48)
#define NAMES_112 NAMES_104 ", %52, %53, %54, %55"
#define ACC_112 ACC_104, FOUR(52)
#define NAMES_120 NAMES_112 ", %56, %57, %58, %59"
#define ACC_120 ACC_112, FOUR(56)
#define NAMES_128 NAMES_120 ", %60, %61, %62, %63"
#define ACC_128 ACC_120, FOUR(60)
#define NAMES_136 NAMES_128 ", %64, %65, %66, %67"
#define ACC_136 ACC_128, FOUR(64)
#define NAMES_144 NAMES_136 ", %68, %69, %70, %71"
#define ACC_144 ACC_136, FOUR(68)
#define NAMES_152 NAMES_144 ", %72, %73, %74, %75"
#define ACC_152 ACC_144, FOUR(72)
#define NAMES_160 NAMES_152 ", %76, %77, %78, %79"
#define ACC_160 ACC_152, FOUR(76)
#define NAMES_168 NAMES_160 ", %80, %81, %82, %83"
#define ACC_168 ACC_160, FOUR(80)
#define NAMES_176 NAMES_168 ", %84, %85, %86, %87"
#define ACC_176 ACC_168, FOUR(84)
#define NAMES_184 NAMES_176 ", %88, %89, %90, %91"
#define ACC_184 ACC_176, FOUR(88)
#define NAMES_192 NAMES_184 ", %92, %93, %94, %95"
#define ACC_192 ACC_184, FOUR(92)
#define NAMES_200 NAMES_192 ", %96, %97, %98, %99"
#define ACC_200 ACC_192, FOUR(96)
#define NAMES_208 NAMES_200 ", %100, %101, %102, %103"
#define ACC_208 ACC_200, FOUR(100)
#define NAMES_216 NAMES_208 ", %104, %105, %106, %107"
#define ACC_216 ACC_208, FOUR(104)
#define NAMES_224 NAMES_216 ", %108, %109, %110, %111"
#define ACC_224 ACC_216, FOUR(108)
#define NAMES_232 NAMES_224 ", %112, %113, %114, %115"
#define ACC_232 ACC_224, FOUR(112)
#define NAMES_240 NAMES_232 ", %116, %117, %118, %119"
#define ACC_240 ACC_232, FOUR(116)
#define NAMES_248 NAMES_240 ", %120, %121, %122, %123"
#define ACC_248 ACC_240, FOUR(120)
#define NAMES_256 NAMES_248 ", %124, %125, %126, %127"
#define ACC_256 ACC_248, FOUR(124)
