// The two steps of every run that touch each tensor, as plain Python functions. Calling a method of a torch class, or
// reading a tensor's attributes in Python, takes longer than a small net does. See torchdag/runtime/replay/entry.py.
//
// Not every system has Python's headers. The rest of the library does without them.
#if __has_include(<Python.h>)

#define AT_PER_OPERATOR_HEADERS  // or torch's headers declare every op, which doubles the time to compile
#include <torch/csrc/autograd/python_variable.h>
#include <torch/library.h>

#include "tape.h"

namespace torchdag {
namespace {

// This file keeps to Python's own calls, as pybind11's take long to compile.
using Owned = std::unique_ptr<PyObject, void (*)(PyObject*)>;
Owned own(PyObject* object) {
  if (!object) throw std::bad_alloc();
  return {object, Py_DecRef};
}

bool is_plain(PyObject* value) {
  if (!THPVariable_CheckExact(value)) return false;
  const at::Tensor& tensor = THPVariable_Unpack(value);
  return tensor.layout() == at::kStrided && !tensor.is_nested() && tensor.is_contiguous() && !tensor.is_neg();
}

// The signature has the names, and then the bytes of the tensors' dtypes, devices and shapes.
PyObject* take_plain_feeds(PyObject*, PyObject* feeds) {
  HANDLE_TH_ERRORS
  if (!PyDict_CheckExact(feeds)) Py_RETURN_NONE;
  const Py_ssize_t count = PyDict_Size(feeds);
  const Owned tensors = own(PyList_New(count)), signature = own(PyTuple_New(count + 1));
  c10::SmallVector<int64_t, 64> numbers;
  PyObject *name, *value;
  Py_ssize_t taken = 0;
  for (Py_ssize_t position = 0; taken < count && PyDict_Next(feeds, &position, &name, &value); ++taken) {
    if (!is_plain(value)) break;
    const at::Tensor& tensor = THPVariable_Unpack(value);
    const at::Device device = tensor.device();
    numbers.append({int64_t(tensor.scalar_type()), int64_t(device.type()), device.index(), tensor.dim()});
    numbers.append(tensor.sizes().begin(), tensor.sizes().end());
    PyList_SET_ITEM(tensors.get(), taken, Py_NewRef(value));
    PyTuple_SET_ITEM(signature.get(), taken, Py_NewRef(name));
  }
  if (taken < count) Py_RETURN_NONE;
  Owned bytes = own(PyBytes_FromStringAndSize(reinterpret_cast<const char*>(numbers.data()), numbers.size_in_bytes()));
  PyTuple_SET_ITEM(signature.get(), count, bytes.release());
  return PyTuple_Pack(2, tensors.get(), signature.get());
  END_HANDLE_TH_ERRORS
}

// Takes a tape, so that it lives; its address; and a list of tensors, which no other thread may change meanwhile.
PyObject* replay(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count == 3 && PyLong_Check(arguments[1]) && PyList_Check(arguments[2]),
                   "replay takes a tape, its address and a list");
  Tape* tape = static_cast<Tape*>(PyLong_AsVoidPtr(arguments[1]));
  Given given;
  for (Py_ssize_t index = 0; index < PyList_GET_SIZE(arguments[2]); ++index) {
    PyObject* item = PyList_GET_ITEM(arguments[2], index);
    TORCH_CHECK_TYPE(THPVariable_Check(item), "a plan takes tensors, not a ", Py_TYPE(item)->tp_name);
    given.emplace_back(THPVariable_Unpack(item));
  }
  std::vector<at::Tensor> results;
  std::exception_ptr error;
  // No destructor may take the GIL back: when Python shuts down, that ends a daemon thread by unwinding its stack.
  PyThreadState* thread = PyEval_SaveThread();
  try {
    results = tape->replay_in_order(given);
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  PyEval_RestoreThread(thread);
  if (error) std::rethrow_exception(error);
  Owned wrapped = own(PyList_New(results.size()));
  for (size_t index = 0; index < results.size(); ++index) {
    PyList_SET_ITEM(wrapped.get(), index, own(THPVariable_Wrap(std::move(results[index]))).release());
  }
  return wrapped.release();
  END_HANDLE_TH_ERRORS
}

void add_python_functions(const std::string& module_name) {
  static PyMethodDef functions[] = {{"take_plain_feeds", take_plain_feeds, METH_O},
                                    {"replay", reinterpret_cast<PyCFunction>(replay), METH_FASTCALL},
                                    {}};
  const PyGILState_STATE state = PyGILState_Ensure();
  PyObject* module = PyImport_AddModule(module_name.c_str());
  if (!module || PyModule_AddFunctions(module, functions) < 0) PyErr_Clear();  // the twins stay
  PyGILState_Release(state);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchdag, library) { library.def("add_python_functions", add_python_functions); }

}  // namespace torchdag

#endif
