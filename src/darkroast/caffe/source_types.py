"""The data layers, by their types."""

from darkroast.caffe import sources
from darkroast.caffe.annotated import AnnotatedSource
from darkroast.caffe.label_maps import LabelmapSource

SOURCES: dict[str, type[sources.DataSource]] = {
    "Data": sources.DatabaseSource,
    "ImageData": sources.ImageSource,
    "HDF5Data": sources.HDF5Source,
    "MemoryData": sources.MemorySource,
    "DummyData": sources.DummySource,
    "WindowData": sources.DataSource,
    "AnnotatedData": AnnotatedSource,
    "ImageLabelmapData": LabelmapSource,
}
