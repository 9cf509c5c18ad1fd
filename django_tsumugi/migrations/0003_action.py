from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("django_tsumugi", "0002_submission")]

    operations = [
        migrations.CreateModel(
            name="Action",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("at", models.DateTimeField(auto_now_add=True)),
                ("who", models.TextField()),
                ("kind", models.CharField(max_length=16)),
                ("subject", models.CharField(db_index=True, max_length=255)),
                ("run_mark", models.CharField(default="", max_length=40)),
                ("what", models.TextField()),
            ],
            options={"default_permissions": ()},
        )
    ]
