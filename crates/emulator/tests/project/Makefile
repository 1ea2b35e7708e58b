# Builds the program in the ways that Makefiles do.
NVCC = /usr/local/cuda/bin/nvcc -gencode arch=compute_35,code=sm_35 -gencode arch=compute_75,code=[sm_75,compute_75]
LIBRARIES = -lcublas -lcusparse

all: at_once by_nvcc by_gcc shared

at_once: main.cpp kernels.cu twice.cu
	$(CUDA_HOME)/bin/nvcc -arch=sm_90 -G -rdc=true -cudart shared $^ $(LIBRARIES) -o $@

by_nvcc: main.o kernels.o libtwice.a
	nvcc main.o kernels.o -L. -ltwice $(LIBRARIES) -o $@

by_gcc: main.o kernels.o linked.o libtwice.a
	g++ $^ -L/usr/local/cuda/lib64 -lcudart -lcuda $(LIBRARIES) -o $@

shared: main.o libkernels.so
	g++ $^ -Wl,-rpath,'$$ORIGIN' -L$(CUDA_PATH)/lib64 -lcudart_static -lcublas_static -lcusparse -ldl -o $@

libkernels.so: kernels.o twice.o
	$(NVCC) -shared $^ -o $@

linked.o: kernels.o libtwice.a
	$(NVCC) -dlink $^ -o $@

libtwice.a: twice.o
	ar rcs $@ $^

%.o: %.cu
	$(NVCC) -dc -MMD -Xcompiler "-fPIC -Wall" $< -o $@

%.o: %.cpp
	g++ -I/usr/local/cuda/include -c $< -o $@
